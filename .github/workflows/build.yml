name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # The tests use the newest torch, and code that compiles there may not compile on the oldest.
  oldest-torch:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install 'torch==2.11.*'
      - run: pip install '.[train]'
      - working-directory: ${{ runner.temp }}
        run: |
          python -c "import torch; assert torch.__version__.startswith('2.11.')"
          shardwright doctor
          shardwright train --nproc 2 --parallel tp=2 --device cpu --steps 3 --out run

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  # They are built from the sdist, which shows that it holds all that a build needs.
  wheels:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: [tests, sdist]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        # These have no build for Python 3.10.
        include:
          - { torch: "2.15", skip: "cp310-*" }
          - { torch: "2.16", skip: "cp310-*" }
    env:
      CIBW_SKIP: ${{ matrix.skip }}
      TORCH_RELEASE: ${{ matrix.torch }}
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
      - run: pipx run cibuildwheel==4.4.0 ./*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-torch${{ matrix.torch }}
          path: wheelhouse/*.whl
