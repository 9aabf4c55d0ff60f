#![no_main]

use messina::internals::HelloReader;

// However the bytes are cut into segments, the name is the same.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut reader = HelloReader::default();
    let stepwise = (0..=bytes.len()).find_map(|end| reader.read(&bytes[..end]).transpose());
    let whole = HelloReader::default().read(bytes).transpose();
    assert_eq!(stepwise.map(Result::ok), whole.map(Result::ok));
});
