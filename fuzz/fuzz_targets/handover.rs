#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| messina::internals::check_message(bytes));
