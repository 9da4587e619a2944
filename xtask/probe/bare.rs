//! The machine's limit: a TLS copy with hashing on both ends, into a file, with no protocol at all.

use std::fs::File;
use std::io::{BufRead, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustls::pki_types::PrivateKeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

pub(crate) const CHUNK: usize = 1 << 20;

/// The settings of both ends.
pub(crate) struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

/// From memory into a new file, which is synced as `receive` does. Returns the seconds that it took.
pub(crate) fn timed_copy(data: &[u8], to: &Path) -> Result<f64> {
    let (tls, began) = (tls()?, Instant::now());
    copy(&tls, data, data.len(), to)?.sync_all()?;
    Ok(began.elapsed().as_secs_f64())
}

pub(crate) fn tls() -> Result<Tls> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key =
        PrivateKeyDer::try_from(made.signing_key.serialize_der()).map_err(anyhow::Error::msg)?;
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone())?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();

    Ok(Tls {
        client: Arc::new(client),
        server: Arc::new(server),
    })
}

/// Copies `size` bytes over the file `to`, or into a new one.
pub(crate) fn copy(tls: &Tls, mut from: impl BufRead, size: usize, to: &Path) -> Result<File> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let socket = TcpStream::connect(listener.local_addr()?)?;
    let mut near = StreamOwned::new(
        ClientConnection::new(tls.client.clone(), "localhost".try_into()?)?,
        socket,
    );
    let far = StreamOwned::new(
        ServerConnection::new(tls.server.clone())?,
        listener.accept()?.0,
    );
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(to)?;
    thread::scope(|scope| {
        let receiving = scope.spawn(|| receive(far, size, &file));
        let mut hasher = blake3::Hasher::new();
        while let waiting @ [_, ..] = from.fill_buf()? {
            let len = waiting.len().min(CHUNK);
            hasher.update(&waiting[..len]);
            near.write_all(&waiting[..len])?;
            from.consume(len);
        }
        near.flush()?;
        ensure!(
            receiving.join().expect("the receiver panicked")? == hasher.finalize(),
            "the bare copy is damaged"
        );
        Ok(())
    })?;
    Ok(file)
}

fn receive(mut from: impl Read, size: usize, mut file: &File) -> Result<blake3::Hash> {
    let (mut chunk, mut hasher) = (vec![0; CHUNK], blake3::Hasher::new());
    for offset in (0..size).step_by(CHUNK) {
        let part = &mut chunk[..CHUNK.min(size - offset)];
        from.read_exact(part)?;
        hasher.update(part);
        file.write_all(part)?;
    }
    Ok(hasher.finalize())
}
