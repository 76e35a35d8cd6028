//! A TLS configuration, made from the PEM files that Python has read.

use std::error::Error;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

#[pyclass(frozen)]
pub struct Tls(pub TlsAcceptor);

#[pymethods]
impl Tls {
    #[new]
    fn new(key: &[u8], chain: &[u8], client_ca: Option<&[u8]>) -> PyResult<Self> {
        match configure(key, chain, client_ca) {
            Ok(config) => Ok(Self(Arc::new(config).into())),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        }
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
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            for certificate in CertificateDer::pem_slice_iter(pem) {
                roots.add(certificate?)?;
            }
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
        }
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
