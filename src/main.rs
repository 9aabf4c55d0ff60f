fn main() -> std::process::ExitCode {
    messina::main()
}
