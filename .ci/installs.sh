# The checks of .ci/full that install parablob as users do, and use it from outside the checkout.

# Runs the main job with the Python and the command of the environment target/$1.
use_installed() {
    local bin=$PWD/target/$1/bin job=$PWD/scripts/main_job.py
    (cd "$(mktemp -d)" && PATH=$bin:$PATH "$bin/python" "$job" "${@:2}")
}

use_command() {
    local command=$PWD/$1 given=$PWD/tests/fixtures/format-1/store
    (cd "$(mktemp -d)" && "$command" convert "$given@2" step.safetensors && "$command" store add run step.safetensors --step 1 &&
        "$command" verify run && "$command" diff run@1 "$given@2")
}

check_dependencies() {
    need_conda deny cargo-deny
    target/deny/bin/cargo-deny --workspace check licenses sources
    # The advisories come from GitHub.
    if git ls-remote https://github.com/RustSec/advisory-db >/dev/null 2>&1; then
        target/deny/bin/cargo-deny --workspace check advisories
    else
        echo "SKIPPED the advisories: their database cannot be reached"
    fi
}

check_wheel() {
    scripts/wheels.sh
    environment installed --reinstall target/dist/*x86_64.whl
    use_installed installed
}

# The oldest Python, NumPy and torch that we claim. The wheel is built by the oldest Rust.
check_floors() {
    compgen -G 'target/dist/*x86_64.whl' || scripts/wheels.sh x86_64
    need_conda python-floor python=3.10
    PYTHON=target/python-floor/bin/python environment floors --reinstall-package parablob target/dist/*x86_64.whl \
        -r python/requirements-floors.txt
    use_installed floors --torch
    export PARABLOB_CLI=$PWD/target/floors/bin/parablob
    (cd python && ../target/floors/bin/python -m pytest -m "not slow" tests/test_{store,load_into,strides,follow,average}.py)
}

# The sdist, and the last commit by its URL. A debug build tests the packaging as well.
check_sources() {
    export CARGO_TARGET_DIR=$PWD/target/sources MATURIN_PEP517_ARGS="--profile dev"
    local url=file://$(git rev-parse --path-format=absolute --git-common-dir) commit=$(git rev-parse HEAD)
    rm -rf target/sdist
    maturin sdist --manifest-path python/Cargo.toml --out target/sdist
    for source in target/sdist/*.tar.gz "git+$url@$commit#subdirectory=python"; do
        python -m venv --clear target/from-source
        target/from-source/bin/pip install --quiet "$source"
        use_installed from-source
    done
    cargo install --debug --locked --force --root target/from-git --git "$url" --rev "$commit" parablob
    use_command target/from-git/bin/parablob
}

check_crates() {
    export CARGO_TARGET_DIR=$PWD/target/sources
    cargo package --locked --allow-dirty --no-verify --package parablob
    local unpacked=$(mktemp -d)
    tar --extract --file target/sources/package/parablob-[0-9]*.crate --directory "$unpacked" --strip-components 1
    cargo install --debug --locked --force --root target/from-crate --path "$unpacked"
    use_command target/from-crate/bin/parablob
    # The side crate is built against the library as packaged, which stands in for the registry's.
    # cargo notes that patch in the side crate's lock file, so the file is put back afterwards.
    cp integrations/candle/Cargo.lock target/sources/candle.lock
    trap 'cp target/sources/candle.lock integrations/candle/Cargo.lock' EXIT
    cargo package --allow-dirty --manifest-path integrations/candle/Cargo.toml --target-dir target/candle \
        --config "patch.crates-io.parablob.path = '$unpacked'"
}
