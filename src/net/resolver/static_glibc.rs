//! What a statically linked binary needs before it looks a name up.

use std::ffi::{c_char, c_int};

/// Limits lookups to /etc/hosts and DNS. Any other source in nsswitch.conf is a module that was
/// built for the machine's glibc, and loading it into ours can crash.
#[expect(unsafe_code, reason = "no crate wraps this call")]
pub(crate) fn use_built_in_sources() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    if cfg!(target_feature = "crt-static") {
        // SAFETY: both strings end with a NUL, and glibc copies what it needs of them.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
