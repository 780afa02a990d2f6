//! Links a release binary so that a short run maps in little of it. docs/performance.md has the figures.

use std::env;
use std::process::Command;

/// Puts the functions that most runs use side by side. `scripts/link/record` writes it.
const ORDER: &str = "scripts/link/order.ld";
/// The first glibc that reads packed relocations.
const PACKING_GLIBC: [u32; 2] = [2, 36];

fn main() {
    println!("cargo::rerun-if-changed={ORDER}");
    let var = |name| env::var(name).unwrap_or_default();
    // Here Rust links with lld. A linker of the user's own choice may take neither option.
    let usual_linker = var("TARGET") == "x86_64-unknown-linux-gnu"
        && var("RUSTC_LINKER").is_empty()
        && !["linker", "fuse-ld", "ld-path"].iter().any(|choice| var("CARGO_ENCODED_RUSTFLAGS").contains(choice));
    if !usual_linker || var("PROFILE") != "release" || var("CARGO_FEATURE_CLI").is_empty() {
        return;
    }
    println!("cargo::rustc-link-arg-bins=-T{}/{ORDER}", var("CARGO_MANIFEST_DIR"));
    if var("HOST") == var("TARGET") && glibc().is_some_and(|version| version[..] >= PACKING_GLIBC[..]) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc() -> Option<Vec<u32>> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    str::from_utf8(&answer).ok()?.trim().strip_prefix("glibc ")?.split('.').map(|part| part.parse().ok()).collect()
}
