# Builds a wheel for each version of Python and the source archive, and publishes them when a version's tag is pushed.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    # The wheel needs a C library at least as new as that of the system which builds it.
    runs-on: ubuntu-22.04
    strategy:
      matrix:
        # The newest torch needs Python 3.11.
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the compiler
        run: sudo apt-get update && sudo apt-get install -y g++-12
      - name: Build
        run: scripts/build-wheel
        env:
          CXX: g++-12
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl

  # For a torch that the wheels have no library for.
  source:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz

  publish:
    if: github.ref_type == 'tag'
    needs: [wheel, source]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # For trusted publishing.
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
