#!/usr/bin/env bash
# Usage: get_perf_analyzer.sh PYTHON
# Puts a perf_analyzer beside PYTHON, whose environment has Isotrope's `serve` extra. Current
# releases need glibc 2.38. This one runs on older systems, with two of that extra's libraries.
set -euo pipefail
python=$1
prefix=$("$python" -c 'import sys; print(sys.prefix)')
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia_pytriton.libs
home=$prefix/perf-analyzer
rm -rf "$home"
"$python" -m pip install -q --no-deps --target "$home" tritonclient==2.51.0
ln -s "$libraries"/libb64-*.so.0d "$home/libb64.so.0d"
ln -s "$libraries"/libcudart-*.so.12* "$home/libcudart.so.12"
cat > "$prefix/bin/perf_analyzer" <<'SCRIPT'
#!/bin/sh
home=$(dirname "$0")/../perf-analyzer
LD_LIBRARY_PATH=$home exec "$home/bin/perf_analyzer" "$@"
SCRIPT
chmod +x "$prefix/bin/perf_analyzer"
