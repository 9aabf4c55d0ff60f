#![no_main]

// A file is read, or refused by its name.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = messina::internals::parse_config(bytes) {
        let text = error.to_string();
        assert!(text.starts_with("config: ") || text.starts_with("--"), "{text}");
    }
});
