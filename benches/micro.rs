//! Reading a hello, looking a name up, and building the table.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/hello.rs"]
mod hello;

use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, criterion_group, criterion_main};
use hello::{Hello, in_records};
use messina::internals::{HelloReader, Routes};

fn names(count: usize) -> Vec<String> {
    (0..count)
        .map(|n| format!("{n:08}-0000-4000-8000-000000000000.cql.t{}.example.com", n / 10))
        .collect()
}

fn hello(criterion: &mut Criterion) {
    for (label, length, record) in
        [("classic", 512, 16384), ("post-quantum", 1800, 16384), ("one-byte records", 1800, 1)]
    {
        let bytes = in_records(&Hello::new(&names(1)[0]).padded_to(length).message(), record);
        criterion.bench_function(&format!("hello/{label}"), |bencher| {
            bencher.iter(|| HelloReader::default().read(black_box(&bytes)).unwrap().unwrap());
        });
    }
}

fn lookup(criterion: &mut Criterion) {
    for count in [10, 100_000] {
        let names = names(count);
        let mut routes = Routes::new(&names).unwrap();
        routes.build();
        let mut asked = names.iter().cycle();
        criterion.bench_function(&format!("lookup/{count}"), |bencher| {
            bencher.iter(|| assert!(routes.contains(asked.next().unwrap())));
        });
    }
}

fn build(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("build");
    group.sample_size(20);
    for count in [1000, 10_000] {
        let names = names(count);
        group.bench_function(BenchmarkId::new("first", count), |bencher| {
            bencher.iter_batched_ref(
                || Routes::new(&names).unwrap(),
                Routes::build,
                BatchSize::LargeInput,
            );
        });
        let mut routes = Routes::new(&names).unwrap();
        group.bench_function(BenchmarkId::new("again", count), |bencher| {
            bencher.iter(|| routes.build())
        });
    }
}

criterion_group!(benches, hello, lookup, build);
criterion_main!(benches);
