//! How fast FOBS values are written and read.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fedferry_core::{Dxo, Limits, Map, Shareable, Value, fobs};

fn task_with_a_thousand_references(c: &mut Criterion) {
    let reference = |n| Map::new().with("type", "ref").with("data", format!("T{n}"));
    let tensor = |n| (format!("layers.{n}.weight"), Value::object("torch.Tensor", "TensorDecomposer", reference(n)));
    let task = Value::from(Shareable::new().with_dxo(Dxo::new(Dxo::WEIGHTS, (0..1000).map(tensor).collect())));
    let bytes = fobs::encode(&task).unwrap();

    let mut group = c.benchmark_group("fobs");
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    group.bench_function("encode", |b| b.iter(|| fobs::encode(&task).unwrap()));
    group.bench_function("decode", |b| b.iter(|| fobs::decode(bytes.clone(), Limits::default()).unwrap()));
    group.finish();
}

criterion_group!(benches, task_with_a_thousand_references);
criterion_main!(benches);
