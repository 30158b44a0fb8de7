# What the checks need beyond cargo. Source this from the project's folder; all goes under target/.

export PATH=$PWD/target/env/bin:$PATH
# The extension finds Python's symbols in the interpreter that loads it.
export PYO3_BUILD_EXTENSION_MODULE=1 PYO3_PYTHON=$PWD/target/env/bin/python

step() { printf '\n== %d:%02d  %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

need_uv() {
    [ -x target/env/bin/uv ] || { python3 -m venv target/env && python -m pip install --quiet uv; }
}

need_debian() {
    dpkg --status "$@" >/dev/null 2>&1 || { apt-get update -qq && apt-get install -qq --no-install-recommends "$@"; }
}

# Makes target/$1 from conda-forge's packages.
need_conda() {
    [ -d "target/$1" ] || micromamba create --quiet --yes --prefix "$PWD/target/$1" --channel conda-forge "${@:2}"
}

# Makes target/$1, for tools whose pins the main environment cannot hold.
environment() {
    need_uv
    [ -d "target/$1" ] || uv venv --quiet --python "${PYTHON:-$PYO3_PYTHON}" "target/$1"
    uv pip install --quiet --python "target/$1/bin/python" "${@:2}"
}

# Puts the oldest Rust that we support first on the path, with the other targets' libraries.
oldest_rust() {
    need_conda rust rust=1.89 rust-src=1.89 rust-std-{aarch64-unknown-linux-gnu,x86_64-apple-darwin,x86_64-pc-windows-msvc}=1.89
    export PATH=$PWD/target/rust/bin:$PATH
}

# The one Python environment, in which `import parablob` gives the package in python/src.
python_environment() {
    need_uv
    # Where Python may not write bytecode, each of the tests' many processes would compile torch anew.
    uv pip install --quiet --compile-bytecode --python "$PYO3_PYTHON" -r python/requirements-test.txt
    echo "$PWD/python/src" >"$(python -c 'import site; print(site.getsitepackages()[0])')/parablob.pth"
}

# MinIO. Without micromamba there is none, and the S3 tests say that they were skipped.
s3_server() {
    if command -v micromamba >/dev/null; then need_conda minio minio-server; fi
    [ ! -x target/minio/bin/minio ] || export PARABLOB_MINIO=$PWD/target/minio/bin/minio
}

# The command and the extension, from one build of the library with every feature.
build_all() {
    cargo build --quiet --workspace --all-features
    install target/debug/lib_native.so python/src/parablob/_native.abi3.so
}
