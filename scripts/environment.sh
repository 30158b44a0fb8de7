# What the checks need beyond cargo. Source this from the project's folder; all goes under target/.

export PATH=$PWD/target/env/bin:$PATH
# The extension finds Python's symbols in the interpreter that loads it.
export PYO3_BUILD_EXTENSION_MODULE=1 PYO3_PYTHON=$PWD/target/env/bin/python

step() { printf '\n== %d:%02d  %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# The one Python environment, in which `import parablob` gives the package in python/src.
python_environment() {
    [ -x target/env/bin/uv ] || { python3 -m venv target/env && python -m pip install --quiet uv; }
    # Where Python may not write bytecode, each of the tests' many processes would compile torch anew.
    uv pip install --quiet --compile-bytecode --python "$PYO3_PYTHON" -r python/requirements-test.txt
    echo "$PWD/python/src" >"$(python -c 'import site; print(site.getsitepackages()[0])')/parablob.pth"
}

# MinIO. Without micromamba there is none, and the S3 tests say that they were skipped.
s3_server() {
    if [ ! -x target/minio/bin/minio ] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$PWD/target/minio" --channel conda-forge minio-server
    fi
    [ ! -x target/minio/bin/minio ] || export PARABLOB_MINIO=$PWD/target/minio/bin/minio
}

# The command and the extension, from one build of the library with every feature.
build_all() {
    cargo build --quiet --workspace --all-features
    install target/debug/lib_native.so python/src/parablob/_native.abi3.so
}
