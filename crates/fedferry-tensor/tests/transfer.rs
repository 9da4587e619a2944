//! Models between two cells.

use std::fs;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::{Map, Value};
use fedferry_net::{Body, Cell, Message, Security};
use fedferry_tensor::net::{
    Placement, QuantizedWriter, ReceiverSettings, TensorReceiver, TensorSender, Topic,
};
use fedferry_tensor::{Bits, Dtype, Error, Layout, Model, ModelWriter, Quantized, Rounding};
use tokio::sync::Notify;

const PATIENCE: Duration = Duration::from_secs(30);
const BLOCK: u64 = 512 << 10;

struct Pair {
    folder: tempfile::TempDir,
    receiver: TensorReceiver,
    site: Cell,
    server: Cell,
}

impl Pair {
    /// The receiver keeps each model under its task's name, and uses the one before as its basis.
    async fn new() -> Self {
        let (folder, server) = (
            tempfile::tempdir().unwrap(),
            Cell::builder("server").build().unwrap(),
        );
        let inbox = folder.path().join("in");
        fs::create_dir(&inbox).unwrap();
        let mut settings = ReceiverSettings::on_disk(&inbox);
        (settings.timeout, settings.max_bytes) = (PATIENCE, u64::MAX);
        let receiver = TensorReceiver::builder(Topic::TaskResult)
            .settings(settings)
            .place(move |offer| match offer.task {
                "unwanted" => Err("nobody asked for it".into()),
                task => {
                    Ok(Placement::at(inbox.join(task)).basis(Model::open(&inbox.join(task)).ok()))
                }
            })
            .register(&server);
        let url = server
            .listen(&"tcp://127.0.0.1:0".parse().unwrap(), &Security::Clear)
            .await
            .unwrap();
        let site = Cell::builder("site-1").build().unwrap();
        site.connect(&url, &Security::Clear, None).await.unwrap();
        Self {
            folder,
            receiver,
            site,
            server,
        }
    }

    /// A large tensor that spans blocks, then small ones that share one.
    fn model(&self, blocks: u64, changed_byte: u8) -> Model {
        let small = (0..50).map(|index| (format!("small.{index}"), Dtype::U8, vec![100]));
        let layout = Layout::new(
            small.chain([("large".into(), Dtype::U8, vec![blocks * BLOCK])]),
            None,
        )
        .unwrap();
        let mut data: Vec<u8> = (0..=250)
            .collect::<Vec<_>>()
            .repeat(layout.data_len() as usize / 251 + 1);
        data.truncate(layout.data_len() as usize);
        data[BLOCK as usize] = changed_byte;
        let mut writer = ModelWriter::create(&self.folder.path().join("out"), layout).unwrap();
        writer.write(&data).unwrap();
        writer.finish_unsynced().unwrap()
    }

    async fn send(&self, task: &str, model: &Model) -> Result<u64, Error> {
        let sent = self.sender().send(task, model, drop).await?;
        let received = self.receiver.wait("site-1", task).await.unwrap();
        assert!(
            fs::read(received.path.unwrap()).unwrap()
                == fs::read(self.folder.path().join("out")).unwrap()
        );
        Ok(sent.bytes_sent)
    }

    fn sender(&self) -> TensorSender {
        TensorSender::new(&self.site, "server", Topic::TaskResult)
    }

    fn inbox(&self) -> Vec<String> {
        let names = fs::read_dir(self.folder.path().join("in")).unwrap();
        names
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    async fn ask(&self, step: &str, message: Message) -> Result<Value, fedferry_net::Error> {
        self.site
            .request(
                "server",
                "tensor_stream",
                &format!("task_result.{step}"),
                message,
                PATIENCE,
            )
            .await?
            .body
            .value()
            .await
    }

    /// Speaks the protocol by hand, which also pins its wire form.
    async fn send_by_hand(
        &self,
        header: &str,
        records: Vec<u8>,
    ) -> Result<Value, fedferry_net::Error> {
        let hash = Bytes::copy_from_slice(blake3::hash(header.as_bytes()).as_bytes());
        let offer = Map::new()
            .with("layout", Bytes::from(header.to_owned()))
            .with("layout_hash", hash);
        let attempt = self
            .ask(
                "offer",
                Message::new(offer)
                    .with_header("fedferry_protocol", 2)
                    .with_header("task", "t"),
            )
            .await?
            .as_map()
            .unwrap()
            .u64("attempt");
        self.ask(
            "blocks",
            Message::from(Body::bytes(records)).with_header("attempt", attempt),
        )
        .await
    }
}

#[tokio::test]
async fn only_the_blocks_that_changed_are_sent() {
    let pair = Pair::new().await;
    assert_eq!(
        pair.send("t", &pair.model(5, 0)).await,
        Ok(5 * BLOCK + 5000)
    );
    assert_eq!(pair.send("t", &pair.model(5, 0)).await, Ok(0));
    assert_eq!(pair.send("t", &pair.model(5, 1)).await, Ok(BLOCK));

    let empty = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/inputs/safetensors/no_tensors.safetensors");
    fs::copy(&empty, pair.folder.path().join("out")).unwrap();
    assert_eq!(pair.send("t", &Model::open(&empty).unwrap()).await, Ok(0));
}

#[tokio::test]
async fn a_retry_sends_only_the_rest_and_waiters_hear_each_attempt_s_own_end() {
    let (pair, far_enough) = (Pair::new().await, Notify::new());
    let model = pair.model(100, 0);
    let cut = |progress: fedferry_tensor::Progress| {
        _ = (progress.done >= 70 * BLOCK).then(|| far_enough.notify_one())
    };
    tokio::select! {
        _ = async { pair.sender().send("t", &model, cut).await } => panic!("it was not cut"),
        () = far_enough.notified() => {}
    }
    for _ in 0..2 {
        let error = pair.receiver.wait("site-1", "t").await.unwrap_err();
        assert_eq!(
            error.to_string(),
            "site-1 gave up: the transfer was cancelled"
        );
    }
    assert!(!pair.inbox().contains(&"t".into()));

    pair.receiver.expect_retry("site-1", "t");
    let (early, sent) = tokio::join!(pair.receiver.wait("site-1", "t"), pair.send("t", &model));
    // At most a window of 32 blocks, and the few being queued, were on their way.
    assert!(
        early.is_ok() && sent.clone().unwrap() < 68 * BLOCK,
        "{sent:?}"
    );
    assert_eq!(pair.inbox(), ["t"]);
}

#[tokio::test]
async fn damaged_cut_and_oversized_models_get_no_name() {
    let pair = Pair::new().await;
    let header = |size: u64| {
        format!(r#"{{"w":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}"#)
    };
    let record = |kind, data: &[u8]| [&[kind], &blake3::hash(b"abc").as_bytes()[..], data].concat();
    for (size, records, words) in [
        (3, record(1, b"abd"), "does not match its hash"),
        (3, record(0, b""), "does not match its hash"),
        (3, record(1, b"ab"), "ends early"),
        (3, record(1, b"abcd"), "goes on after its last block"),
        (1 << 59, Vec::new(), "make room"),
    ] {
        assert!(
            pair.send_by_hand(&header(size), records)
                .await
                .unwrap_err()
                .to_string()
                .contains(words),
            "{words}"
        );
        assert!(
            pair.receiver
                .wait("site-1", "t")
                .await
                .unwrap_err()
                .to_string()
                .contains(words)
        );
        pair.receiver.clear().await;
        assert_eq!(pair.inbox(), [""; 0]);
    }
    pair.send_by_hand(&header(3), record(1, b"abc"))
        .await
        .unwrap();
    assert_eq!(
        pair.receiver
            .wait("site-1", "t")
            .await
            .unwrap()
            .model
            .read("w")
            .unwrap(),
        b"abc"
    );

    let refused = pair.send("unwanted", &pair.model(2, 0)).await.unwrap_err();
    assert_eq!(refused.to_string(), "server refused: nobody asked for it");
    tokio::time::pause();
    assert!(
        pair.receiver
            .wait("site-2", "t")
            .await
            .unwrap_err()
            .is_transient()
    );
}

#[test]
fn a_spare_file_of_any_size_is_written_over_unless_it_has_another_name() {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let [spare, other, path] = ["spare", "other", "model"].map(|name| folder.path().join(name));
    for (len, is_shared) in [(1, false), (9000, false), (9000, true)] {
        std::fs::write(&spare, vec![7; len]).unwrap();
        let old = std::fs::File::open(&spare).unwrap();
        is_shared.then(|| std::fs::hard_link(&spare, &other).unwrap());
        let layout = Layout::new([("w".into(), Dtype::U8, vec![100])], None).unwrap();
        let mut writer = ModelWriter::recycle(&spare, &path, layout).unwrap();
        writer.write(&[1; 100]).unwrap();
        writer.finish().unwrap();
        assert_eq!(Model::open(&path).unwrap().read("w").unwrap(), [1; 100]);
        assert_eq!(
            path.metadata().unwrap().ino() != old.metadata().unwrap().ino(),
            is_shared
        );
    }
    assert_eq!(std::fs::read(other).unwrap(), [7; 9000]);
}

#[tokio::test]
async fn a_quantised_model_travels_as_its_steps_to_a_receiver_that_has_its_start() {
    let pair = Pair::new().await;
    let mut dice = fastrand::Rng::with_seed(1);
    let out = pair.folder.path().join("out");
    let mut noise = || {
        let tensors = [
            ("count".into(), Dtype::I64, vec![3]),
            ("bias".into(), Dtype::F32, vec![77]),
            ("w".into(), Dtype::F32, vec![3, 100_001]),
        ];
        let layout = Layout::new(tensors, None).unwrap();
        let data: Vec<_> = (0..layout.data_len() / 4)
            .flat_map(|_| dice.f32().to_le_bytes())
            .collect();
        let mut writer = ModelWriter::create(&out, layout).unwrap();
        writer.write(&data).unwrap();
        writer.finish_unsynced().unwrap()
    };
    for (rounding, task, most) in [
        (Bits::Four.into(), "four", 0.13),
        (Bits::Eight.into(), "eight", 0.25),
        // The entropy of the places, signs and sizes is 0.8%.
        (Rounding::Largest(0.03), "sparse", 0.01),
    ] {
        let start = noise();
        let whole = pair.send(task, &start).await.unwrap() as f64;
        let quantized = Quantized::new(&noise(), &start, None, rounding).unwrap();
        let saved = quantized.model.save_unsynced(&out).unwrap();
        let share = pair.send(task, &saved).await.unwrap() as f64 / whole;
        assert!(share < most, "{share}");
        let to_a_stranger = pair
            .send(&format!("{task}-again"), &quantized.model)
            .await
            .unwrap();
        assert!(to_a_stranger as f64 > 0.5 * whole);

        // In one pass, and sent meanwhile, it has the same bytes and travels as the same steps.
        let task = format!("{task}-growing");
        pair.sender().send(&task, &start, drop).await.unwrap();
        pair.receiver.take("site-1", &task).unwrap();
        let error = quantized.error.fingerprint().unwrap();
        let [values_file, error_file] = [(&quantized.model, "values"), (&quantized.error, "error")]
            .map(|(model, name)| {
                ModelWriter::create(&out.with_file_name(name), model.layout().clone()).unwrap()
            });
        let writer = QuantizedWriter::new(&quantized, Some(values_file), error_file).unwrap();
        let growing = writer.growing();
        let writing = async { tokio::task::spawn_blocking(|| writer.write(|_| true)).await };
        let (sent, written) = tokio::join!(pair.send(&task, growing.model()), writing);
        assert_eq!(sent.unwrap() as f64 / whole, share);
        assert_eq!(
            written.unwrap().unwrap().error.fingerprint().unwrap(),
            error
        );
        assert!(fs::read(out.with_file_name("values")).unwrap() == fs::read(&out).unwrap());
    }

    let start = noise();
    let start_file = fs::File::options().write(true).open(&out).unwrap();
    pair.send("touched", &start).await.unwrap();
    let saved = Quantized::new(&noise(), &start, None, Bits::Four)
        .unwrap()
        .model
        .save_unsynced(&out)
        .unwrap();
    start_file.set_len(0).unwrap();
    pair.send("touched", &saved).await.unwrap();
}

#[tokio::test]
async fn an_attempt_that_is_replaced_has_let_go_of_its_file_when_the_next_is_placed() {
    let pair = Pair::new().await;
    let (whole, partial) = (
        pair.folder.path().join("whole"),
        pair.folder.path().join("partial"),
    );
    let _receiver = TensorReceiver::builder(Topic::TaskData)
        .place(
            move |_| match fs::File::open(&partial).map(|file| file.try_lock()) {
                Ok(Err(_)) => Err("the file is in use".into()),
                _ => Ok(Placement::at(&whole).resume_from(&partial)),
            },
        )
        .register(&pair.server);
    let model = pair.model(2, 0);
    let header = fs::read(pair.folder.path().join("out")).unwrap()
        [8..model.layout().data_start() as usize]
        .to_vec();
    let offer = Map::new()
        .with(
            "layout_hash",
            Bytes::copy_from_slice(blake3::hash(&header).as_bytes()),
        )
        .with("layout", Bytes::from(header));
    for _ in 0..2 {
        let message = Message::new(offer.clone())
            .with_header("fedferry_protocol", 2)
            .with_header("task", "task");
        pair.site
            .request(
                "server",
                "tensor_stream",
                "task_data.offer",
                message,
                PATIENCE,
            )
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn an_offer_of_another_release_is_refused_by_name() {
    let pair = Pair::new().await;
    let offer = Message::new(Map::new()).with_header("task", "t");
    let error = pair.ask("offer", offer).await.unwrap_err().to_string();
    assert!(
        error.contains("the sender speaks fedferry's protocol 1, and the receiver speaks 2"),
        "{error}"
    );
}
