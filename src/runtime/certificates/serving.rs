//! The certificate that a listener presents, kept current without a restart.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use arc_swap::ArcSwapOption;
use rustls::{
    ServerConfig,
    pki_types::ServerName,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
    version::{TLS12, TLS13},
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{
    authority::{Authority, Usage},
    shared_ca::SharedCa,
};
use crate::{
    api::installation::TrustBundle,
    net::tls::{self, PROVIDER, ProvesPossession},
    runtime::{health::Gate, supervisor::Supervisor},
    util::{
        config::{Invalid, duration, require},
        error::describe,
    },
};

/// How often certificate files are read. Polling also follows the symlink swaps of a mounted Secret.
const FILE_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Further DNS names and IP addresses for certificates from the daemon's own CA.
    pub names: Vec<String>,
    #[serde(with = "duration")]
    pub lifetime: Duration,
    pub min_version: TlsVersion,
}

/// A version of TLS. The names begin with a letter, since YAML reads `1.2` as a number.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub enum TlsVersion {
    #[default]
    #[serde(rename = "tls1.2")]
    Tls12,
    #[serde(rename = "tls1.3")]
    Tls13,
}

impl Default for Config {
    fn default() -> Self {
        let lifetime = Duration::from_hours(24 * 30);
        Self { cert_file: None, key_file: None, names: Vec::new(), lifetime, min_version: TlsVersion::default() }
    }
}

impl Config {
    /// Checks the settings and reads the files. `section` is this config's own key, such as `proxy.tls`.
    pub fn validate(&self, section: &str) -> Result<(), Invalid> {
        let key = |name: &str| format!("{section}.{name}");
        require(self.cert_file.is_none() || self.key_file.is_some(), &key("cert_file"), "needs key_file beside it")?;
        require(self.key_file.is_none() || self.cert_file.is_some(), &key("key_file"), "needs cert_file beside it")?;
        require(self.lifetime.as_secs() >= 3, &key("lifetime"), "must be at least 3s")?;
        for name in &self.names {
            let is_valid = ServerName::try_from(name.strip_prefix("*.").unwrap_or(name)).is_ok();
            require(is_valid, &key("names"), &format!("{name:?} is neither a DNS name nor an IP address"))?;
        }
        match self.files().map(|(cert_file, key_file)| read_files(cert_file, key_file)) {
            Some(Err(error)) => Err(Invalid { key: key("cert_file"), problem: describe(&*error) }),
            _ => Ok(()),
        }
    }

    /// Adds the host of a URL to the names.
    pub fn reached_at(mut self, url: Option<&str>) -> Self {
        let url = url.and_then(|url| url.parse::<http::Uri>().ok());
        self.names.extend(url.as_ref().and_then(|url| Some(url.host()?.trim_matches(['[', ']']).to_owned())));
        self
    }

    fn files(&self) -> Option<(&Path, &Path)> {
        Some((self.cert_file.as_deref()?, self.key_file.as_deref()?))
    }
}

/// A listener's current certificate.
#[derive(Debug)]
pub struct ServingCertificate {
    listener: &'static str,
    min_version: TlsVersion,
    current: ArcSwapOption<CertifiedKey>,
    trust_bundle: ArcSwapOption<TrustBundle>,
}

impl ServingCertificate {
    /// One with no certificate. Handshakes fail until a certificate is set.
    pub fn new(listener: &'static str, min_version: TlsVersion) -> Arc<Self> {
        Arc::new(Self { listener, min_version, current: ArcSwapOption::empty(), trust_bundle: ArcSwapOption::empty() })
    }

    /// Has the supervisor follow the configured files, or else run `ca` and keep a certificate from it current.
    /// Readiness waits for the first, unless the CA is one that is made on demand.
    pub fn spawn(
        task: &'static str,
        config: Config,
        ca: &Arc<SharedCa>,
        usage: Usage,
        supervisor: &mut Supervisor,
    ) -> Arc<Self> {
        let certificate = Self::new(ca.purpose, config.min_version);
        let gate = supervisor.health().gate(task, task);
        let kept = certificate.clone();
        let ca = ca.clone();
        let is_awaited = ca.is_wanted();
        supervisor.spawn(task, move || {
            let kept = kept.clone();
            let config = config.clone();
            let ca = ca.clone();
            let gate = gate.clone();
            async move {
                match config.files() {
                    Some((cert_file, key_file)) => kept.follow_files(cert_file, key_file, &gate).await,
                    None => tokio::select! {
                        never = ca.run() => Ok(never),
                        failed = kept.issue_and_renew(&config, &ca, usage, is_awaited, &gate) => failed,
                    },
                }
            }
        });
        certificate
    }

    pub fn current(&self) -> Option<Arc<CertifiedKey>> {
        self.current.load_full()
    }

    /// Whom clients should trust.
    pub fn trust_bundle(&self) -> Option<TrustBundle> {
        self.trust_bundle.load().as_deref().cloned()
    }

    /// Offers HTTP/2 and HTTP/1.1, and asks for a client certificate without judging it; see
    /// [`crate::net::tls::ClientCa`].
    pub fn acceptor(self: &Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        let versions: &[_] = match self.min_version {
            TlsVersion::Tls12 => &[&TLS13, &TLS12],
            TlsVersion::Tls13 => &[&TLS13],
        };
        let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(Arc::new(ProvesPossession))
            .with_cert_resolver(self.clone());
        config.alpn_protocols = vec![crate::net::dial::WIDE_HTTP2.to_vec(), b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    pub fn set(&self, pair: Arc<CertifiedKey>) {
        if self.current.load().as_ref().is_some_and(|current| current.cert == pair.cert) {
            return;
        }
        if let Some((_, leaf)) = pair.cert.first().and_then(|der| X509Certificate::from_der(der).ok()) {
            let expires = leaf.validity().not_after;
            tracing::info!(listener = self.listener, %expires, "serving a new certificate");
            metrics::gauge!("flagship_tls_certificate_expiry_timestamp_seconds", "listener" => self.listener)
                .set(expires.timestamp() as f64);
        }
        self.current.store(Some(pair));
    }

    async fn follow_files(&self, cert_file: &Path, key_file: &Path, gate: &Gate) -> anyhow::Result<Infallible> {
        let mut reported = None;
        loop {
            let cert_file = cert_file.to_owned();
            let key_file = key_file.to_owned();
            // cert-manager puts the CA beside the certificate.
            let read = move || (read_files(&cert_file, &key_file), std::fs::read(cert_file.with_file_name("ca.crt")));
            let (read, ca) = tokio::task::spawn_blocking(read).await?;
            let ca = tls::to_pem(tls::certificates(&ca.unwrap_or_default()).unwrap_or_default());
            self.trust_bundle.store(Some(Arc::new(TrustBundle { ca, fingerprint: None })));
            let problem = read.map(|pair| self.set(pair)).err().map(|error| describe(&*error));
            if let Some(problem) = problem.as_ref().filter(|&problem| Some(problem) != reported.as_ref()) {
                tracing::warn!(listener = self.listener, problem, "keeping the last good certificate");
                metrics::counter!("flagship_tls_reload_failures_total", "listener" => self.listener).increment(1);
            }
            gate.set(problem.clone().filter(|_| self.current.load().is_none()));
            reported = problem;
            sleep(FILE_POLL_INTERVAL).await;
        }
    }

    async fn issue_and_renew(
        &self,
        config: &Config,
        ca: &SharedCa,
        usage: Usage,
        is_awaited: bool,
        gate: &Gate,
    ) -> anyhow::Result<Infallible> {
        let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned(), "::1".to_owned()];
        for service in ["flagship".to_owned(), format!("flagship-{}", ca.purpose)] {
            names
                .extend([".svc", ".svc.cluster.local"].map(|suffix| format!("{service}.{}{suffix}", ca.key.namespace)));
        }
        names.extend(config.names.clone());
        let mut changes = ca.subscribe();
        loop {
            let current = changes.borrow_and_update().clone();
            self.trust_bundle.store(current.as_ref().ok().map(|authority| Arc::new(authority.trust_bundle())));
            let authority = match current {
                // Until there is a real one, health checks get a certificate that nobody trusts.
                Err(_) if !is_awaited => Ok(Arc::new(Authority::generate("stand-in")?)),
                current => current,
            };
            if let Ok(authority) = &authority {
                self.set(authority.issue(&names, config.lifetime, usage)?);
            }
            gate.set(authority.err().map(|unavailable| unavailable.to_string()));
            // Renewal needs only the CA in memory, so it goes on while the hub is away.
            tokio::select! {
                () = sleep(config.lifetime / 3) => {}
                changed = changes.changed() => changed?,
            }
        }
    }
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current.load_full()
    }
}

fn read_files(cert_file: &Path, key_file: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    let read = |path: &Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    tls::key_pair(&read(cert_file)?, &read(key_file)?)
        .with_context(|| format!("cannot serve {} with the key {}", cert_file.display(), key_file.display()))
}
