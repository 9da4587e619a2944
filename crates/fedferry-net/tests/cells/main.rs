//! Cells among themselves, on real sockets.

mod links;
mod requests;
mod trust;

use std::time::Duration;

use fedferry_net::{Body, Cell, Error, Identity, Roots, Security, Trust, Url};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_RSA_SHA256,
};

const PATIENCE: Duration = Duration::from_secs(30);

fn any_port() -> Url {
    "tcp://127.0.0.1:0".parse().unwrap()
}

fn on_every_scheme() -> [Url; 3] {
    ["tcp", "http", "grpc"].map(|scheme| format!("{scheme}://localhost:0").parse().unwrap())
}

fn echoing(builder: fedferry_net::Builder) -> Cell {
    let cell = builder.build().unwrap();
    for channel in ["task", "peer"] {
        cell.handle(channel, "echo", |request| async {
            Ok(Body::bytes(request.message.body.into_bytes().await?).into())
        });
    }
    cell
}

async fn dial(name: &str, url: &Url) -> Cell {
    let cell = echoing(Cell::builder(name));
    cell.connect(url, &Security::Clear, None).await.unwrap();
    cell
}

async fn echo(from: &Cell, to: &str, channel: &str, size: usize) -> Result<(), Error> {
    let data: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
    let reply = from
        .request(
            to,
            channel,
            "echo",
            Body::bytes(data.clone()).into(),
            PATIENCE,
        )
        .await?;
    assert!(reply.body.into_bytes().await? == data);
    Ok(())
}

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str, until_year: i32) -> Identity {
        self.issue_for(name, 1975..until_year)
    }

    fn issue_for(&self, name: &str, years: std::ops::Range<i32>) -> Identity {
        let (mut params, key) = (
            CertificateParams::new([name.into()]).unwrap(),
            KeyPair::generate_for(&PKCS_RSA_SHA256).unwrap(),
        );
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = rcgen::date_time_ymd(years.start, 1, 1);
        params.not_after = rcgen::date_time_ymd(years.end, 1, 1);
        let certificate = params.signed_by(&key, &self.0).unwrap();
        Identity::from_pem(certificate.pem().as_bytes(), key.serialize_pem().as_bytes()).unwrap()
    }

    fn trust(&self, identity: Identity) -> Trust {
        Trust::new(identity, Roots::from_pem(self.0.pem().as_bytes()).unwrap())
            .with_common_name("server", "fl.example.org")
    }

    fn trusting(&self, identity: Identity) -> Security {
        Security::Mutual(self.trust(identity))
    }
}
