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
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{Authority, PROVIDER, peer::ProvesPossession};
use crate::{
    backoff::Backoff,
    hub::Hub,
    setting::{Invalid, duration, require},
    supervisor::{Gate, Supervisor},
};

/// Files are polled, which also follows the symlink swaps of a mounted Secret.
const FILE_POLL: Duration = Duration::from_secs(1);
/// How soon a replica follows a CA that was replaced in its Secret.
const CA_POLL: Duration = Duration::from_mins(1);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// Further DNS names and IP addresses for certificates from the daemon's own CA.
    pub names: Vec<String>,
    #[serde(with = "duration")]
    pub lifetime: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { cert_file: None, key_file: None, names: Vec::new(), lifetime: Duration::from_hours(24 * 30) }
    }
}

impl Config {
    /// `section` is this config's own key, such as `proxy.tls`.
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
            Some(Err(error)) => Err(Invalid { key: key("cert_file"), problem: format!("{error:#}") }),
            _ => Ok(()),
        }
    }

    fn files(&self) -> Option<(&Path, &Path)> {
        Some((self.cert_file.as_deref()?, self.key_file.as_deref()?))
    }
}

#[derive(Debug)]
pub struct ServingCertificate {
    listener: &'static str,
    current: ArcSwapOption<CertifiedKey>,
}

impl ServingCertificate {
    /// Handshakes fail until a certificate is set.
    pub fn new(listener: &'static str) -> Arc<Self> {
        Arc::new(Self { listener, current: ArcSwapOption::empty() })
    }

    /// Has the supervisor keep a certificate current, and readiness wait for the first.
    pub fn spawn(
        listener: &'static str,
        task: &'static str,
        config: Config,
        hub: &Hub,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<TlsAcceptor> {
        let (certificate, hub, gate) = (Self::new(listener), hub.clone(), supervisor.health().gate(task, task));
        let acceptor = certificate.acceptor()?;
        supervisor.spawn(task, move || certificate.clone().maintain(config.clone(), hub.clone(), gate.clone()));
        Ok(acceptor)
    }

    /// Offers HTTP/2 and HTTP/1.1, and asks for a client certificate without judging it; see [`super::ClientCa`].
    pub fn acceptor(self: &Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(ProvesPossession))
            .with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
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

    /// Follows the configured files, or else issues and renews from the CA in the Secret `flagship-LISTENER-ca`.
    async fn maintain(self: Arc<Self>, config: Config, hub: Hub, gate: Gate) -> anyhow::Result<Infallible> {
        match config.files() {
            Some((cert_file, key_file)) => self.follow_files(cert_file, key_file, &gate).await,
            None => self.issue_and_renew(&config, &hub, &gate).await,
        }
    }

    async fn follow_files(&self, cert_file: &Path, key_file: &Path, gate: &Gate) -> anyhow::Result<Infallible> {
        let mut reported = None;
        loop {
            let (cert_file, key_file) = (cert_file.to_owned(), key_file.to_owned());
            let read = tokio::task::spawn_blocking(move || read_files(&cert_file, &key_file)).await?;
            let problem = read.map(|pair| self.set(pair)).err().map(|error| format!("{error:#}"));
            if let Some(problem) = problem.as_ref().filter(|&problem| Some(problem) != reported.as_ref()) {
                tracing::warn!(listener = self.listener, problem, "keeping the last good certificate");
                metrics::counter!("flagship_tls_reload_failures_total", "listener" => self.listener).increment(1);
            }
            gate.set(problem.clone().filter(|_| self.current.load().is_none()));
            reported = problem;
            sleep(FILE_POLL).await;
        }
    }

    async fn issue_and_renew(&self, config: &Config, hub: &Hub, gate: &Gate) -> anyhow::Result<Infallible> {
        let secret = format!("flagship-{}-ca", self.listener);
        let service = format!("flagship.{}.svc", hub.namespace);
        let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned(), "::1".to_owned()];
        names.extend([format!("{service}.cluster.local"), service].into_iter().chain(config.names.clone()));

        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let mut authority = loop {
            match Authority::shared(hub, &secret).await {
                Ok(authority) => break authority,
                Err(error) => {
                    let problem = format!("the CA in Secret {}/{secret}: {error:#}", hub.namespace);
                    tracing::warn!("waiting for {problem}");
                    gate.set(Some(problem));
                    backoff.pause().await;
                }
            }
        };
        loop {
            self.set(authority.issue(&names, config.lifetime)?);
            gate.open();
            // Renewal needs only the CA in memory, so it goes on while the hub is away.
            tokio::select! {
                () = sleep(config.lifetime / 3) => {}
                replacement = replaced(&authority, hub, &secret) => authority = replacement,
            }
        }
    }
}

async fn replaced(current: &Authority, hub: &Hub, secret: &str) -> Authority {
    loop {
        sleep(CA_POLL).await;
        match Authority::shared(hub, secret).await {
            Ok(stored) if stored.certificate_pem() != current.certificate_pem() => return stored,
            Ok(_) => {}
            Err(error) => tracing::warn!(secret, error = format!("{error:#}"), "keeping the CA that is in memory"),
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
    super::key_pair(&read(cert_file)?, &read(key_file)?)
        .with_context(|| format!("cannot serve {} with the key {}", cert_file.display(), key_file.display()))
}
