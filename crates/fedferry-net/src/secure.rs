//! End-to-end secure messages, whose payload no cell on the way can read or forge.

use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use dashmap::DashMap;
use fedferry_core::{Frame, Map};

use crate::cipher::Cipher;
use crate::exchange::Exchange;
use crate::path::Path;
use crate::{Body, Error, Message, Trust, header};

const MAX_PEERS: usize = 16_384;
const CERTIFICATE: &str = "cert_content";

/// This process's key, and the certificates that other cells have shown.
pub(crate) struct Keyring {
    trust: Trust,
    peers: DashMap<String, Arc<Cipher>>,
}

impl Keyring {
    pub(crate) fn new(trust: Trust) -> Self {
        Self { trust, peers: DashMap::new() }
    }

    fn introduction(&self) -> Message {
        let certificate = Bytes::copy_from_slice(self.trust.identity.certificate_pem());
        Message::new(Map::new().with(CERTIFICATE, certificate).with("cert_ca_content", self.trust.roots.pem.clone()))
    }

    async fn meet(&self, path: &Path, introduction: Body) -> Result<Arc<Cipher>, Error> {
        let fields = introduction.value().await?.into_map().unwrap_or_default();
        let pem = fields.bin(CERTIFICATE).ok_or_else(|| no_key(&path.there))?;
        let certificate = self.trust.roots.verify(pem)?;
        self.trust.check_name(&path.hub.name, &path.there, &certificate.name).map_err(Error::Untrusted)?;
        let cipher = Arc::new(Cipher::new(&self.trust.identity, certificate)?);
        if self.peers.len() >= MAX_PEERS {
            self.peers.clear(); // those that are still there are asked again
        }
        self.peers.insert(path.there.clone(), cipher.clone());
        Ok(cipher)
    }
}

fn no_key(cell: &str) -> Error {
    Error::Invalid(format!("{cell} has no key for secure messages"))
}

fn keyring(path: &Path) -> Result<&Keyring, Error> {
    path.hub.keyring.as_ref().ok_or_else(|| no_key(&path.here))
}

/// The cipher for the other end of `path`, if certificates have been exchanged.
pub(crate) fn known(path: &Path) -> Option<Arc<Cipher>> {
    Some(keyring(path).ok()?.peers.get(&path.there)?.clone())
}

/// Exchanges certificates unless that is done. Boxed, because sending the request is what calls this.
pub(crate) fn cipher(path: &Path) -> Pin<Box<dyn Future<Output = Result<Arc<Cipher>, Error>> + Send + '_>> {
    Box::pin(async move {
        if let Some(cipher) = known(path) {
            return Ok(cipher);
        }
        let (keyring, exchange) = (keyring(path)?, Exchange::new(path, path.hub.settings.idle));
        let reply = exchange.request(header::KEY_CHANNEL, header::KEY_EXCHANGE, keyring.introduction()).await?;
        keyring.meet(path, reply.body).await
    })
}

pub(crate) async fn answer_exchange(path: &Path, introduction: Body) -> Result<Message, Error> {
    let keyring = keyring(path)?;
    keyring.meet(path, introduction).await?;
    Ok(keyring.introduction())
}

pub(crate) fn seal(cipher: &Cipher, frame: &mut Frame) -> Result<(), Error> {
    frame.headers.insert(header::ENCRYPTED, true);
    frame.headers.insert(header::CLEAR_LEN, frame.payload.len());
    frame.payload = cipher.seal(&frame.payload)?.into();
    Ok(())
}

pub(crate) fn open(cipher: &Cipher, path: &Path, frame: &mut Frame) -> Result<(), Error> {
    let Some(clear) = cipher.open(&frame.payload) else {
        keyring(path)?.peers.remove(&path.there); // it may have a new certificate
        return Err(Error::Untrusted(format!("a secure message from {} was changed, or is not from it", path.there)));
    };
    frame.payload = clear.into();
    Ok(())
}
