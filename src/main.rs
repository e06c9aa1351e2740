fn main() -> std::process::ExitCode {
    pullgate::run()
}
