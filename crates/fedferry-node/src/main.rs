//! Starts the `fedferry` program, all of which is in `lib.rs`.

fn main() -> std::process::ExitCode {
    fedferry_node::main()
}
