#!/usr/bin/env bash
# Runs the main job from a wheel and from a git URL. Dependencies are borrowed from the venv in $1.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1/bin/pip" wheel -q --no-deps -w "$work" .
for source in "$work"/rbln_cli-*.whl "git+file://$checkout"; do
  cd "$(mktemp -d -p "$work")"
  "$1/bin/python" -m venv venv
  venv/bin/pip install -q --no-deps "$source"
  echo "$1"/lib/python*/site-packages >"$(echo venv/lib/python*/site-packages)/borrowed.pth"
  venv/bin/python -c "import rbln_cli, sys; assert rbln_cli.__file__.startswith(sys.prefix)"
  venv/bin/rbln compile smolvlm.yaml
  venv/bin/rbln run --image "$checkout/cat.jpg" --max-new-tokens 12 </dev/null | grep -i cat
done
