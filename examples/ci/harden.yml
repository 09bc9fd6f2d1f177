# A GitHub Actions workflow that hardens a root file system, fails when protection drops, and boots
# the result.
#
# It expects this project as a submodule at tools/kpac-rewrite, and a Makefile that builds
# build/rootfs.ext4. To have later runs held to this one's coverage, commit its report.json as
# kpac-baseline.json. A kpac-policy.toml takes the place of the options below.
name: harden

on: [push, pull_request]

permissions:
  contents: read
  security-events: write

jobs:
  harden:
    runs-on: ubuntu-latest
    container: debian:trixie # It has the source of a kernel that the patch fits.
    env:
      KPAC_CACHE: /tmp/kpac
    steps:
      - run: |
          apt-get update
          apt-get install -y git pipx e2fsprogs xz-utils

      - uses: actions/checkout@v4
        with:
          submodules: true

      - run: |
          apt-get install -y $(sed 's/#.*//' tools/kpac-rewrite/scripts/packages-demo.txt)
          pipx install --global ./tools/kpac-rewrite
          git config --global --add safe.directory "$PWD"

      - uses: actions/cache@v4
        with:
          path: /tmp/kpac/images
          key: kpac-${{ hashFiles('tools/kpac-rewrite/kernel/**') }}

      - run: make build/rootfs.ext4

      - id: harden
        run: |
          SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
          export SOURCE_DATE_EPOCH
          mkdir -p out
          policy=
          set -- --add-signing --fail-under-functions 95
          if [ -f kpac-policy.toml ]; then policy=--policy=kpac-policy.toml; set -- $policy; fi
          if [ -f kpac-baseline.json ]; then set -- "$@" --baseline kpac-baseline.json; fi
          kpac-rewrite build/rootfs.ext4 -o out/rootfs.ext4 "$@" \
            --report out/report.json --report out/report.html --report out/report.sarif
          kpac-rewrite verify out/rootfs.ext4 --original build/rootfs.ext4 $policy

      - id: boot
        run: |
          kernel=$(kpac-rewrite kernel build --linux 6.12)
          kpac-rewrite run --kernel "$kernel" --boot out/rootfs.ext4 --console out/console.log

      # The reports are written even when a gate fails, which is when they are wanted most.
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: hardened
          path: out/

      - if: always() && hashFiles('out/report.sarif') != ''
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: out/report.sarif
