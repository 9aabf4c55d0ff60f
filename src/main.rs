/// glibc's allocator wastes a third of a connection's memory on tokio's aligned blocks, and keeps
/// what a peak has left.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    messina::main()
}
