//! One fuzz target for each parser, chosen by `FUZZ_TARGET`. Run `cargo xtask fuzz`.
#![no_main]

mod blocks;

use std::io::{Cursor, Write};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use bytes::Bytes;
use fedferry_core::stream::{Packet, Receiver, StreamId};
use fedferry_core::{Frame, Limits, Shareable, fobs};
use fedferry_job::spec::JobSpec;
use fedferry_job::{app, datasets, kit, support};
use fedferry_pipe::workflow::wire;
use fedferry_pipe::{JsonLinesWriter, Message, MetricsReceiver, Outcome, Task};
use fedferry_resource::{GpuPool, Manager, Settings};
use fedferry_tensor::{Average, Error, Model};

static TARGET: LazyLock<String> = LazyLock::new(|| env::var("FUZZ_TARGET").unwrap());
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| env::var_os("FUZZ_FOLDER").unwrap().into());
static SERVER: LazyLock<kit::Kit> = LazyLock::new(|| {
    let url = "tcp://localhost:1".parse().unwrap();
    kit::provision(
        &FOLDER.join("kits"),
        &url,
        &kit::NewMembers::default(),
        Some(&FOLDER.join("authority")),
        &Default::default(),
    )
    .unwrap();
    kit::request(&FOLDER.join("site"), Some("site-1")).unwrap();
    kit::Kit::open(&FOLDER.join("kits/server")).unwrap()
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| match TARGET.as_str() {
    "frames" => frame(data),
    "fobs" => payload(data),
    "streams" => stream(data),
    "models" => model(data),
    "npy" => array(data),
    "journal" => journal(data),
    "pipe" => message(data),
    "job" => drop(JobSpec::read(&file("job.toml", data), &[])),
    "kit" => kit(data),
    "policy" => policy(data),
    "membership" => membership(data),
    "audit" => audit(data),
    "app" => app_config(data),
    "tables" => table(data),
    "requests" => request(data),
    "workflow" => workflow_call(data),
    "ledger" => ledger(data),
    "blocks" => blocks::receive(data),
    other => panic!("there is no target {other}"),
});

fn file(name: &str, content: &[u8]) -> PathBuf {
    fs::create_dir_all(FOLDER.join(name).parent().unwrap()).unwrap();
    support::files::write(&FOLDER.join(name), content).unwrap();
    FOLDER.join(name)
}

/// Each kind of analysis, on its first three columns.
fn table(data: &[u8]) {
    use fedferry_stats::{Analysis, Answers, Dataset, Family, Kind, Scratch, Site, conduct};
    let dataset = Dataset::at(file("table.csv", data));
    _ = dataset.read_through();
    let names = dataset.column_names().unwrap_or_default();
    let [a, b, c, ..] = &names[..] else { return };
    for kind in [Kind::Describe, Kind::Glm, Kind::Cox, Kind::KaplanMeier] {
        let mut analysis = Analysis::new(kind, "fuzzed");
        let [a, b, c] = [a, b, c].map(|name| Some(name.clone()));
        match kind {
            Kind::Describe => {
                (analysis.columns, analysis.categories, analysis.by) =
                    (Vec::from_iter(a), Vec::from_iter(c), b)
            }
            Kind::Glm => {
                (analysis.columns, analysis.outcome, analysis.family) =
                    (Vec::from_iter(a), b, Some(Family::Poisson))
            }
            Kind::Cox => {
                (analysis.time, analysis.event, analysis.categories) = (a, b, Vec::from_iter(c))
            }
            _ => (analysis.time, analysis.event, analysis.by) = (a, b, c),
        }
        if let Ok(mut site) = Site::open("a", &analysis, &dataset, &Scratch::in_folder(&*FOLDER)) {
            _ = conduct(&analysis, |question| {
                Answers::of_sites([("a".into(), site.answer(question))])
            });
        }
    }
}

fn frame(data: &[u8]) {
    if let Ok(frame) = Frame::decode(Bytes::copy_from_slice(data))
        && let Ok(head) = frame.encode_head(1)
    {
        assert_eq!(
            Frame::decode([&head[..], &frame.payload].concat().into())
                .unwrap()
                .payload,
            frame.payload
        );
    }
}

/// Whole and in pieces, it must come to the same.
fn payload(data: &[u8]) {
    let (whole, mut decoder) = (
        fobs::decode(Bytes::copy_from_slice(data), Limits::default()),
        fobs::Decoder::new(Limits::default()),
    );
    let pushed = data
        .chunks(7)
        .try_for_each(|piece| decoder.push(&mut Bytes::copy_from_slice(piece)).map(drop));
    let in_pieces = pushed.and_then(|()| decoder.finish());
    assert_eq!(
        whole.as_ref().ok().map(|it| it.to_parts()),
        in_pieces.ok().map(|it| it.to_parts())
    );
    if let Ok(document) = whole {
        _ = (
            fedferry_admin::AdminMessage::try_from(&document.value),
            serde_json::to_vec(&document.value),
        );
        _ = Shareable::try_from(document.value).and_then(|it| it.dxo());
    }
}

/// Frames back to back, for one receiver.
fn stream(mut data: &[u8]) {
    let mut receiver = Receiver::new(StreamId::unique(), 1 << 16);
    while let Some((frame, rest)) = data
        .first_chunk()
        .and_then(|prefix| data.split_at_checked(Frame::length(prefix, 1 << 20).ok()?))
    {
        data = rest;
        let Ok(Frame {
            headers, payload, ..
        }) = Frame::decode(Bytes::copy_from_slice(frame))
        else {
            continue;
        };
        match Packet::decode("sm__DATA", headers, payload) {
            Ok(Packet::Chunk(chunk)) if receiver.receive(chunk.clone()).is_err() => {
                return drop(receiver.refuse("").encode());
            }
            Ok(packet) => drop(packet.encode()),
            Err(_) => {}
        }
        _ = (
            receiver.read(),
            receiver.take_ack().map(|ack| Packet::Ack(ack).encode()),
        );
    }
}

/// What opens must be readable to its end.
fn read_all(path: PathBuf) {
    if let Ok(model) = Model::open(&path) {
        model
            .scan(0, model.layout().data_len(), |_| Ok::<_, Error>(()))
            .unwrap();
        let mut average = Average::new();
        average.add("only", model, 1.0);
        _ = average.write(&FOLDER.join("mean"), |_| true);
    }
}

fn model(data: &[u8]) {
    read_all(file(
        if data.starts_with(b"{") {
            "model.safetensors.index.json"
        } else {
            "model.safetensors"
        },
        data,
    ));
}

/// The fuzzer could not guess a zip's checksum, so the array is wrapped for it.
fn array(data: &[u8]) {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(
        "a.npy",
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
    )
    .unwrap();
    zip.write_all(data).unwrap();
    read_all(file("model.npz", &zip.finish().unwrap().into_inner()));
}

/// As it is, and with the checksums of its records mended.
fn journal(data: &[u8]) {
    let (mut mended, mut at) = (data.to_vec(), 20);
    while let Some(length) = data.get(at..).and_then(|rest| rest.first_chunk())
        && let Some(body) = data
            .get(at + 8..)
            .and_then(|rest| rest.get(..u32::from_le_bytes(*length) as usize))
    {
        mended[at + 4..at + 8]
            .copy_from_slice(&crc32c::crc32c(&[length, body].concat()).to_le_bytes());
        at += 8 + body.len();
    }
    for bytes in [data, &mended] {
        let pool = GpuPool::new([("0", 16 << 30), ("1", 16 << 30)]).unwrap();
        _ = Manager::recover(pool, Settings::default(), &file("journal", bytes))
            .map(|(manager, _)| manager.report());
    }
}

fn message(data: &[u8]) {
    if let Ok(message) = Message::decode(Bytes::copy_from_slice(data)) {
        _ = (
            Task::try_from(&message.data),
            Outcome::answering(&Task::default(), &message.data),
        );
        let mut receiver =
            MetricsReceiver::default().with_writer(JsonLinesWriter::new(std::io::sink()));
        _ = receiver.hear("site", &Message::new("metrics", message.data).on("metrics"));
    }
}

/// It stands in turn for each of a real kit's files.
fn kit(data: &[u8]) {
    static CONFIG: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let url = "tcp://localhost:1".parse().unwrap();
        kit::Authority::new()
            .unwrap()
            .write_local_kit(&FOLDER, "site-1", &url, &Default::default())
            .unwrap();
        fs::read(FOLDER.join("startup/fed_client.json")).unwrap()
    });
    file("startup/fed_client.json", &CONFIG);
    let kit = kit::Kit::open(&FOLDER).unwrap();
    for name in ["resources", "authorization", "comm_config", "privacy"] {
        let path = file(&format!("local/{name}.json"), data);
        _ = kit::Local::read(&kit);
        fs::remove_file(path).unwrap();
    }
    // A kit may name any path, and the fuzzer has no business outside its folder.
    if !data.contains(&b'/') && !data.contains(&b'\\') && !data.contains(&0) {
        file("startup/fed_client.json", data);
        _ = kit::Kit::open(&FOLDER);
    }
}

/// As a site's `policy.toml`, `config.toml` and `datasets.toml`, and as the server's policy.
fn policy(data: &[u8]) {
    file("local/policy.toml", data);
    if let Ok(policy) = kit::SitePolicy::read(&FOLDER, kit::Federation::Fedferry) {
        _ = (
            policy.may_vary("optimizer.lr"),
            policy.lets_out("dice/liver"),
        );
    }
    _ = kit::ServerPolicy::read(&FOLDER);
    file("local/config.toml", data);
    _ = kit::read_own_config(&FOLDER);
    file(datasets::DATASETS, data);
    _ = datasets::Datasets::read(&FOLDER);
}

/// As a request for a certificate, as the answer to one, and as a revocation list.
fn membership(data: &[u8]) {
    _ = fedferry_net::Revocations::from_pem(data, &SERVER.roots);
    let path = file("file.pem", data);
    _ = kit::accept(&FOLDER.join("site"), &path, None, |_| Ok(()));
    let mut register = kit::Register::open(&FOLDER.join("authority")).unwrap();
    _ = register.sign(&path, kit::Signing::NewSite, &FOLDER.join("answer.pem"));
}

/// A record that was whole must be so after another line.
fn audit(data: &[u8]) {
    let log = fedferry_admin::AuditLog::new(file("audit.jsonl", data));
    let was_whole = log.verify(|_| {}).is_ok();
    if log
        .append_unsynced(&serde_json::json!({"event": "end"}))
        .is_ok()
        && was_whole
    {
        log.verify(|_| {}).unwrap();
    }
}

/// As an NVFlare app's config, in JSON and in HOCON.
fn app_config(data: &[u8]) {
    let variables = app::Variables {
        site: "site-1",
        job: "job",
        kit: None,
        app: &FOLDER,
        environment: &|_| None,
    };
    for ending in ["json", "conf"] {
        let path = file(&format!("config/config_fed_client.{ending}"), data);
        _ = app::Runs::read(&variables);
        fs::remove_file(path).unwrap();
    }
}

/// What a researcher sends to a standing server.
fn request(data: &[u8]) {
    _ = fedferry_coordinator::read_as_request(&String::from_utf8_lossy(data), &SERVER.roots);
}

/// As the body of a workflow's call, and of the reply to one.
fn workflow_call(data: &[u8]) {
    let empty = wire::encode(&(), Bytes::new()).unwrap();
    let fields = empty.data.into_map().unwrap();
    let message = Message::new(
        &empty.topic,
        fields.with("body", Bytes::copy_from_slice(data)),
    );
    _ = wire::decode::<wire::Request>(&message, "the workflow");
    _ = wire::decode::<wire::Reply>(&message, "the coordinator");
}

/// Its first line gets the right hash. What opens must be a number, and a charge must not lower it.
fn ledger(data: &[u8]) {
    use fedferry_admin::{Budget, Charge, Ledger};
    let line = data.split(|byte| *byte == b'\n').next().unwrap();
    let hash = format!("\n{}\n", blake3::hash(line));
    let ledger = Ledger::new(file("heart.ledger", &[line, hash.as_bytes()].concat()));
    if let Ok(before) = ledger.spent(Budget::UNLIMITED) {
        _ = ledger.charge(Charge::new(1.0, 1.0, 1).unwrap(), Budget::UNLIMITED);
        let after = ledger.spent(Budget::UNLIMITED);
        assert!(before >= 0.0 && after.ok().is_none_or(|after| after >= before));
    }
}
