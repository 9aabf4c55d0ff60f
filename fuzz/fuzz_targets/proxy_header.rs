#![no_main]

use messina::internals::read_proxy_header;

// A header lies within the bytes, and what follows it changes nothing.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(Some(header)) = read_proxy_header(bytes) {
        assert_eq!(read_proxy_header(&bytes[..header.length]), Ok(Some(header)));
    }
});
