# The checks of .ci/full for other platforms. They all use the oldest Rust that we support.

# These start this machine's compiler, or measure what an emulator changes.
NOT_EMULATED=(--skip stand_in_driver --skip we_change_no_other_crate)
# These run on a simulated disk, so they ask nothing of the system, and they take Wine a quarter of an hour.
NOT_EMULATED+=(--skip store::tests::sweeps --skip store::tests::model)

check_aarch64() {
    need_debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    oldest_rust
    # With the 64 KiB pages of a GH200. Under those, qemu 7 gets mincore wrong, and std crashes as it prints a backtrace.
    aarch64-linux-gnu-gcc -shared -fPIC -o target/mincore.so .ci/mincore.c
    export RUST_BACKTRACE=0
    export PARABLOB_TEST_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu -p 65536 -E LD_PRELOAD=$PWD/target/mincore.so"
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$PARABLOB_TEST_RUNNER
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    # The wheel's build covers `remote`, which has no code of its own for any processor.
    cargo test --release --no-fail-fast --no-default-features --features cli,cuda,serde \
        --target aarch64-unknown-linux-gnu --target-dir target/cross --lib --test suite -- "${NOT_EMULATED[@]}"
}

# Lints a target for which there is no C compiler here. Nothing is linked, so none is needed.
lint_for() {
    local stub=$PWD/.ci/no-compiler
    TARGET_CC=$stub TARGET_AR=$stub cargo clippy --workspace --all-features --all-targets --target "$1" --target-dir target/cross -- \
        -D warnings -A clippy::undocumented_unsafe_blocks # This clippy misses comments in macros.
}

check_windows() {
    need_debian gcc-mingw-w64-x86-64 nasm wine wine64
    oldest_rust
    lint_for x86_64-pc-windows-msvc
    export WINEPREFIX=$PWD/target/wine WINEDEBUG=-all CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
    mkdir -p target/wine-libraries
    x86_64-w64-mingw32-gcc -shared -o target/wine-libraries/bcryptprimitives.dll .ci/process_prng.c
    export WINEPATH=$PWD/target/wine-libraries
    # No package has this target's standard library, so it is built from its source.
    export RUSTC_BOOTSTRAP=1
    local rustlib=target/rust/lib/rustlib
    mkdir -p $rustlib/x86_64-pc-windows-gnu/lib
    for object in rsbegin rsend; do
        rustc --target x86_64-pc-windows-gnu --emit=obj --out-dir $rustlib/x86_64-pc-windows-gnu/lib \
            $rustlib/src/rust/library/rtstartup/$object.rs
    done
    cargo test -Zbuild-std --no-fail-fast --target x86_64-pc-windows-gnu --target-dir target/cross --lib --test suite -- "${NOT_EMULATED[@]}"
}

check_macos() {
    oldest_rust
    lint_for x86_64-apple-darwin
}
