#!/usr/bin/env bash
# Installs software Vulkan (Mesa's lavapipe) for the VGF tests, into .vulkan or $ARMC_VULKAN.
set -euo pipefail
prefix=${ARMC_VULKAN:-$(cd "$(dirname "$0")/.." && pwd)/.vulkan}
if compgen -G "$prefix/share/vulkan/icd.d/lvp_icd*.json" >/dev/null; then
  exit 0
fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not installed, so Vulkan is not set up and the VGF runtime tests will be skipped." >&2
  exit 0
fi
micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge mesa-lavapipe libvulkan-loader
