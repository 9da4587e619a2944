//! The coded blocks of a model, as they reach a receiver that holds an earlier one.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use fedferry_core::{Map, Protocol, Value};
use fedferry_net::{Body, Cell, Encoding, Message, Security};
use fedferry_tensor::net::{Placement, TensorReceiver, Topic};
use fedferry_tensor::{Dtype, Layout, ModelWriter};
use tokio::runtime::{Builder, Runtime};

use crate::FOLDER;

const STEPS: u8 = 4;

struct Ends {
    /// That of the model.
    header: Vec<u8>,
    sender: Cell,
    _receiver: (Cell, TensorReceiver),
}

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
static ENDS: LazyLock<Ends> = LazyLock::new(|| RUNTIME.block_on(connect()));

async fn connect() -> Ends {
    let dtypes = [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::U8];
    let layout = Layout::new(
        dtypes.map(|dtype| (dtype.to_string(), dtype, vec![1, 136])),
        None,
    )
    .unwrap();
    let mut writer = ModelWriter::create(&FOLDER.join("basis"), layout.clone()).unwrap();
    writer
        .write(&vec![0x3c; layout.data_len() as usize])
        .unwrap();
    let basis = writer.finish_unsynced().unwrap();
    let server = Cell::builder("server").build().unwrap();
    let receiver = TensorReceiver::builder(Topic::TaskResult)
        .place(move |_| Ok(Placement::default().basis(Some(basis.clone()))))
        .register(&server);
    let url = server
        .listen(&"tcp://127.0.0.1:0".parse().unwrap(), &Security::Clear)
        .await
        .unwrap();
    let sender = Cell::builder("site-1").build().unwrap();
    sender.connect(&url, &Security::Clear, None).await.unwrap();
    let header =
        std::fs::read(FOLDER.join("basis")).unwrap()[8..layout.data_start() as usize].into();
    Ends {
        header,
        sender,
        _receiver: (server, receiver),
    }
}

/// The first byte is the record's kind, and the second the width or the bits. The fuzzer could not guess zstd's frames,
/// so the rest is compressed for it, unless the kind's high bit is set.
pub(crate) fn receive(data: &[u8]) {
    let [kind, form, rest @ ..] = data else {
        return;
    };
    let compress = |part: &[u8]| zstd::bulk::compress(part, 1).unwrap();
    let mut coded = vec![*form];
    match *kind {
        0x80.. => coded.extend(rest),
        STEPS => {
            for frame in rest.splitn(4, |byte| *byte == b'|').map(compress) {
                coded.extend((frame.len() as u32).to_le_bytes());
                coded.extend(frame);
            }
        }
        _ => coded.extend(compress(rest)),
    }
    let record = [
        &[kind & 0x7f],
        &[0; 32][..],
        &(coded.len() as u32).to_le_bytes(),
        &coded,
    ]
    .concat();
    let ends = &*ENDS;
    assert!(
        RUNTIME.block_on(ends.send(record)).is_none(),
        "a block with a wrong hash was taken"
    );
}

impl Ends {
    async fn send(&self, record: Vec<u8>) -> Option<Value> {
        let header = &self.header;
        let offer = Map::new()
            .with("layout", Bytes::copy_from_slice(header))
            .with(
                "layout_hash",
                Bytes::copy_from_slice(blake3::hash(header).as_bytes()),
            );
        let answer = self
            .ask(
                "offer",
                Message::new(offer)
                    .with_header("task", "task")
                    .with_header(Protocol::KEY, Protocol::OURS.number()),
            )
            .await;
        let attempt = answer.and_then(Value::into_map).unwrap().u64("attempt");
        let (writer, body) = Body::pipe(Encoding::Bytes, None);
        let write = async {
            _ = writer.write(record.into()).await; // the reply says why if it fails
            writer.finish(Ok(())).await;
        };
        tokio::join!(
            write,
            self.ask(
                "blocks",
                Message::from(body).with_header("attempt", attempt)
            )
        )
        .1
    }

    async fn ask(&self, step: &str, message: Message) -> Option<Value> {
        let topic = format!("task_result.{step}");
        let reply = self
            .sender
            .request(
                "server",
                "tensor_stream",
                &topic,
                message,
                Duration::from_secs(30),
            )
            .await;
        reply.ok()?.body.value().await.ok()
    }
}
