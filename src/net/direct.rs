//! The transport for members that the hub can dial, itself or through a proxy.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures::future::BoxFuture;
use http::{StatusCode, Uri, header};

use super::{
    dial::{DialConfig, Dialer},
    endpoint::{Credential, Endpoint},
    error::TransportError,
    kube_http::{Request, Response, headers::IMPERSONATE_USER},
    pool::Pool,
    tls,
    tls::Trust,
    transport::{Transport, Upgrade},
};
use crate::net::error::Reason;

/// Where the credential for each request comes from.
pub trait Login: Send + Sync {
    fn credential(&self) -> impl Future<Output = Result<Arc<Credential>, TransportError>> + Send;

    /// The server answered 401.
    fn rejected(&self) {}

    fn expires(&self) -> Option<jiff::Timestamp> {
        None
    }

    fn lifetime(&self) -> Option<Duration> {
        None
    }
}

impl Login for Arc<Credential> {
    async fn credential(&self) -> Result<Arc<Credential>, TransportError> {
        Ok(self.clone())
    }

    fn expires(&self) -> Option<jiff::Timestamp> {
        match self.headers.get(header::AUTHORIZATION) {
            Some(bearer) => crate::util::jwt::expiry(bearer.to_str().ok()?),
            None => tls::expiry(self.certificate.as_ref()?.cert.first()?),
        }
    }

    fn lifetime(&self) -> Option<Duration> {
        match self.headers.get(header::AUTHORIZATION) {
            Some(bearer) => crate::util::jwt::lifetime(bearer.to_str().ok()?),
            None => self
                .expires()?
                .duration_since(tls::not_before(self.certificate.as_ref()?.cert.first()?)?)
                .try_into()
                .ok(),
        }
    }
}

pub struct Direct<L> {
    login: L,
    pool: ArcSwap<Pool>,
}

impl<L: Login> Direct<L> {
    pub fn new(endpoint: Endpoint, login: L, config: Arc<DialConfig>) -> Self {
        Self { login, pool: ArcSwap::from_pointee(Pool::new(Dialer { endpoint, certificate: None, config })) }
    }

    /// The server's URL.
    pub fn server(&self) -> String {
        self.pool.load().dialer.endpoint.server.to_string()
    }

    /// Addresses and signs `request`, and returns the pool whose connections present the matching certificate.
    fn prepare(&self, request: &mut Request, credential: &Credential) -> Result<Arc<Pool>, TransportError> {
        let mut pool = self.pool.load_full();
        let Dialer { endpoint, certificate, config } = &pool.dialer;
        *request.uri_mut() = absolute(&endpoint.server, request.uri())?;
        // `kubectl --as` overrides a kubeconfig's `as`.
        let impersonates = request.headers().contains_key(IMPERSONATE_USER);
        for (name, value) in
            credential.headers.iter().filter(|(name, _)| !impersonates || *name == header::AUTHORIZATION)
        {
            request.headers_mut().append(name, value.clone());
        }
        if certificate.as_ref().map(Arc::as_ptr) != credential.certificate.as_ref().map(Arc::as_ptr) {
            let certificate = credential.certificate.clone();
            pool = Arc::new(Pool::new(Dialer { endpoint: endpoint.clone(), certificate, config: config.clone() }));
            self.pool.store(pool.clone());
        }
        Ok(pool)
    }
}

/// The extension of a request that the API server passes on, so that a 401 need not be about our login.
#[derive(Clone)]
pub struct ForApplication;

fn absolute(server: &Uri, target: &Uri) -> Result<Uri, TransportError> {
    let too_long = || TransportError::new(Reason::InvalidServer, "the URL is too long");
    let mut url = server.clone().into_parts();
    url.path_and_query = match server.path() {
        "/" => target.path_and_query().cloned(),
        prefix => Some(format!("{prefix}{target}").try_into().map_err(|_| too_long())?),
    };
    Uri::from_parts(url).map_err(|_| too_long())
}

impl<L: Login> Transport for Direct<L> {
    fn send(&self, mut request: Request) -> BoxFuture<'_, Result<Response, TransportError>> {
        Box::pin(async move {
            let credential = self.login.credential().await?;
            let is_for_application = request.extensions().get::<ForApplication>().is_some();
            let response = self.prepare(&mut request, &credential)?.send(request).await?;
            if response.status() == StatusCode::UNAUTHORIZED && !is_for_application {
                self.login.rejected();
            }
            Ok(response)
        })
    }

    fn upgrade(&self, mut request: Request) -> BoxFuture<'_, Result<Upgrade, TransportError>> {
        Box::pin(async move {
            let credential = self.login.credential().await?;
            self.prepare(&mut request, &credential)?.upgrade(request).await
        })
    }

    fn log_in(&self) -> BoxFuture<'_, Result<(), TransportError>> {
        Box::pin(async { self.login.credential().await.map(drop) })
    }

    fn is_proxied(&self) -> bool {
        self.pool.load().dialer.endpoint.proxy.is_some()
    }

    fn ca(&self) -> BoxFuture<'_, Result<String, TransportError>> {
        let pool = self.pool.load();
        let pem =
            if let Trust::Roots(roots) = &pool.dialer.endpoint.trust { tls::to_pem(roots) } else { String::new() };
        Box::pin(async { Ok(pem) })
    }

    fn expires(&self) -> Option<jiff::Timestamp> {
        self.login.expires()
    }

    fn lifetime(&self) -> Option<Duration> {
        self.login.lifetime()
    }
}
