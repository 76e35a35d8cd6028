//! TLS handshakes, with the PEM files that Python has read.

mod client_certificates;

use std::error::Error;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_rustls::server::TlsStream;

use crate::tls::client_certificates::Verifier;

#[pyclass(frozen)]
pub struct Tls {
    acceptor: TlsAcceptor,
    /// Is told the address, if there is one, and the cause of each handshake that fails.
    on_failure: Py<PyAny>,
}

#[pymethods]
impl Tls {
    #[new]
    fn new(
        key: &[u8],
        chain: &[u8],
        client_ca: Option<&[u8]>,
        on_failure: Py<PyAny>,
    ) -> PyResult<Self> {
        match configure(key, chain, client_ca) {
            Ok(config) => Ok(Self { acceptor: Arc::new(config).into(), on_failure }),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        }
    }
}

impl Tls {
    pub async fn accept<T>(&self, socket: T, patience: Duration) -> Option<TlsStream<T>>
    where
        T: AsyncRead + AsyncWrite + AsFd + Unpin,
    {
        let peer =
            socket.as_fd().try_clone_to_owned().and_then(|fd| TcpStream::from(fd).peer_addr());
        let cause = match timeout(patience, self.acceptor.accept(socket)).await {
            Ok(Ok(secured)) => return Some(secured),
            Ok(Err(error)) if error.kind() == ErrorKind::InvalidData => error.to_string(),
            Ok(Err(_)) => return None, // It has hung up, as a load balancer's probe does.
            Err(_) => format!("it took over {patience:?}"),
        };
        let peer = peer.ok().map(|peer| peer.to_string());
        Python::attach(|py| self.on_failure.call1(py, (peer, cause)).err().map(|e| e.print(py)));
        None
    }
}

fn configure(
    key: &[u8],
    chain: &[u8],
    client_ca: Option<&[u8]>,
) -> Result<ServerConfig, Box<dyn Error>> {
    #[allow(deprecated, reason = "aws-lc adds post-quantum key exchange, and minutes to a build")]
    let provider = Arc::new(crypto::ring::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => Arc::new(Verifier::new(pem, &provider)?),
    };
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    let key = crypto::ring::sign::any_supported_type(&PrivateKeyDer::from_pem_slice(key)?)?;
    // Python has checked that the two match. rustls's own check would refuse X.509 version 1.
    let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key));
    let builder = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier);
    let mut config = builder.with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}
