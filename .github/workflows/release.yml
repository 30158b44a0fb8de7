# Builds the packages of a tagged release, and tries each on its own system. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: pip install maturin ziglang
      - if: runner.os == 'Linux'
        run: maturin build --release --locked --zig --compatibility manylinux2014 --manifest-path python/Cargo.toml --out dist
      - if: runner.os != 'Linux'
        run: maturin build --release --locked --manifest-path python/Cargo.toml --out dist
      - if: matrix.system == 'ubuntu-24.04'
        run: maturin sdist --manifest-path python/Cargo.toml --out dist
      - run: pip install dist/*.whl
      - run: python "$GITHUB_WORKSPACE/scripts/main_job.py"
        working-directory: ${{ runner.temp }}
      - run: cargo test --locked
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: dist

  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: cargo install --locked cargo-deny
      - run: cargo deny --workspace check advisories licenses sources
