//! Reaching an Argo CD's Redis, and how that Argo CD stores its values.

mod frames;

use std::{
    io::{self, Read, Write},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use flate2::{read::GzDecoder, write::GzEncoder};
pub use frames::{Frames, array, bulk, encode_bulk, first_words, send};
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use crate::{
    net::{
        listener::tune,
        tls::{Trust, client_config},
        transport::Io,
    },
    util::{
        config::{Invalid, invalid, require},
        text::read_file,
    },
};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that is unpacked of a value.
const MAX_VALUE_BYTES: u64 = 16 << 20;

/// A connection to Redis.
pub type Connection = Frames<Box<dyn Io>>;

/// How to reach Argo CD's Redis.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// `HOST:PORT`.
    pub address: Option<String>,
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    pub tls: bool,
    pub ca_file: Option<PathBuf>,
    pub compression: Compression,
    /// What Argo CD puts before each key, and before no channel.
    pub key_prefix: String,
}

/// Argo CD's setting `redis.compression`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Compression {
    #[default]
    Gzip,
    None,
}

impl Compression {
    pub fn encode(self, value: &Value) -> io::Result<Vec<u8>> {
        let json = value.to_string().into_bytes();
        match self {
            Self::None => Ok(json),
            Self::Gzip => {
                let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(&json)?;
                gzip.finish()
            }
        }
    }

    pub fn decode(self, stored: &[u8]) -> serde_json::Result<Value> {
        match self {
            Self::None => serde_json::from_reader(stored.take(MAX_VALUE_BYTES)),
            Self::Gzip => serde_json::from_reader(GzDecoder::new(stored).take(MAX_VALUE_BYTES)),
        }
    }
}

impl Config {
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let check = |holds: bool, key: &str, problem: &str| require(holds, &format!("{section}.{key}"), problem);
        let has_port = |address: &String| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        check(self.address.as_ref().is_none_or(has_port), "address", "must be HOST:PORT, such as argocd-redis:6379")?;
        check(self.password_file.as_ref().is_none_or(|path| path.exists()), "password_file", "there is no such file")?;
        check(self.username.is_none() || self.password_file.is_some(), "username", "needs password_file beside it")?;
        check(self.ca_file.is_none() || self.tls, "ca_file", "needs tls: true beside it")?;
        Trust::from_file(self.ca_file.as_deref()).map(drop).map_err(invalid(format!("{section}.ca_file")))
    }

    /// The key under which Argo CD keeps a cluster's connection state.
    pub fn cluster_info_key(&self, server: &str) -> String {
        let suffix = match self.compression {
            Compression::Gzip => ".gz",
            Compression::None => "",
        };
        format!("{}cluster|info|{server}|1.8.3{suffix}", self.key_prefix)
    }

    /// A connection that has not logged in.
    pub async fn dial(&self) -> io::Result<Box<dyn Io>> {
        let address = self.address.as_deref().ok_or_else(|| io::Error::other("no Redis address is configured"))?;
        let socket = timeout(CALL_TIMEOUT, TcpStream::connect(address)).await?.inspect(tune)?;
        if !self.tls {
            return Ok(Box::new(socket));
        }
        let host = address.rsplit_once(':').unwrap_or_default().0.trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let trust = Trust::from_file(self.ca_file.as_deref()).map_err(io::Error::other)?;
        let connector = TlsConnector::from(client_config(&trust, None, &[]).map_err(io::Error::other)?);
        Ok(Box::new(timeout(CALL_TIMEOUT, connector.connect(name, socket)).await??))
    }

    /// A connection that has logged in, if there is a password.
    pub async fn connect(&self) -> io::Result<Connection> {
        let mut redis = Frames::new(self.dial().await?);
        if let Some(path) = &self.password_file {
            let password = read_file(path)?;
            let words = [Some("AUTH"), self.username.as_deref(), Some(password.trim())];
            redis.call(&words.into_iter().flatten().map(str::as_bytes).collect::<Vec<_>>()).await?;
        }
        Ok(redis)
    }
}

impl Connection {
    /// Sends a command and returns its reply. An error reply becomes an error.
    pub async fn call(&mut self, words: &[&[u8]]) -> io::Result<Bytes> {
        send(&mut self.source, &array(b'*', words)).await?;
        match timeout(CALL_TIMEOUT, self.next()).await?? {
            // Only its code: the rest may quote the command, and so a password.
            error if error.starts_with(b"-") => {
                let code =
                    String::from_utf8_lossy(&error[1..]).split_whitespace().next().unwrap_or_default().to_owned();
                Err(io::Error::other(format!("Redis answered {code}")))
            }
            reply => Ok(reply),
        }
    }
}
