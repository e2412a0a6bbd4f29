name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    # On Windows on Arm, some dependencies have no wheel. On Intel Macs, those of the tests may not.
    continue-on-error: ${{ matrix.os == 'macos-15-intel' || matrix.os == 'windows-11-arm' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04-arm, python: "3.13" }
          - { os: macos-15, python: "3.13" }
          - { os: macos-15-intel, python: "3.12" }
          - { os: windows-2025, python: "3.12" }
          - { os: windows-11-arm, python: "3.14" }
    env:
      PYTHONUTF8: "1"
    steps:
      - name: Keep line endings as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --prefer-binary --editable ".[test]"
      - run: python -c "from nearkin.simd import cpu; print(cpu.INSTRUCTION_SET)"
      - run: python -m pytest -q -n auto --dist worksteal
      - run: python -m pytest -q -n auto tests/system/bounds_tests.py tests/system/x86_tests.py

  other-libraries:
    name: Recipes for other libraries
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test-libraries
