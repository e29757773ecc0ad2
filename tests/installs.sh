#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, for each Python named, and uses it.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export XDG_CACHE_HOME=$work/cache

"$1" -m venv tools
tools/bin/pip install --quiet uv
git clone --quiet "$checkout" clone
tools/bin/uv build --quiet --wheel --python "$1" --out-dir . clone
rm -rf clone

for python in "$@"; do
  for source in avu-*.whl "git+file://$checkout"; do
    rm -rf env run m.avu
    tools/bin/uv venv --quiet --python "$python" env
    tools/bin/uv pip install --quiet --python env "$source"
    env/bin/python -c "
from sklearn.datasets import load_breast_cancer
table = load_breast_cancer(as_frame=True).frame.iloc[:, -6:].rename_axis('id')
table.to_csv('data.csv')
table[:20].to_csv('rows.csv')"
    env/bin/avu train experiment=smoke run_dir=run >/dev/null 2>log || { cat log; exit 1; }
    test -s run/report.html
    env/bin/avu train experiment=renyi recipe.tables=2 run_dir=run/renyi >/dev/null
    env/bin/avu fit data.csv --target target --id id --out m.avu >/dev/null
    env/bin/avu forget m.avu rows.csv | grep "Erased 20 rows by avu" >/dev/null
    (env/bin/avu export m.avu --out draws.nc 2>&1 || true) | grep -F '.[netcdf]' >/dev/null
    (env/bin/avu train -m hydra/launcher=joblib 2>&1 || true) | grep -F '.[sweeps]' >/dev/null
    echo "ok: $(env/bin/python --version), ${source%%:*}"
  done
done
