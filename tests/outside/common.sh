# shellcheck shell=bash
# Sourced by each check in this folder. A check runs by itself, and installs what it needs.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/lsnpipe
work=$(mktemp -d)
started=()
export LSNPIPE=${LSNPIPE:-${CARGO_TARGET_DIR:-$root/target}/debug/lsnpipe}
export SQLSIM=${SQLSIM:-${CARGO_TARGET_DIR:-$root/target}/debug/sqlsim}
export PATH=$cache/python/bin:$PATH
mkdir -p "$cache"

finish() {
  kill "${started[@]}" 2>/dev/null || true
  wait
  rm -rf "$work"
}
trap finish EXIT

need_apt() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

need_pip() {
  [ -x "$cache/python/bin/pip" ] || python3 -m venv "$cache/python"
  "$cache/python/bin/pip" install --quiet "$@"
}

# Installs one conda-forge package in a folder of its own, and puts it on PATH.
need_conda() {
  local folder=$cache/conda/${1%%=*}
  [ -d "$folder/conda-meta" ] || micromamba create -y -q -p "$folder" -c conda-forge "$1" >/dev/null
  PATH=$folder/bin:$PATH
}

# Usage: need_maven NAME GROUP:ARTIFACT:VERSION[:CLASSIFIER]...
# Puts those jars from Maven Central, with all that they need, in $cache/maven/NAME.
need_maven() {
  local folder=$cache/maven/$1 group artifact version classifier
  shift
  [ "$(cat "$folder/wanted" 2>/dev/null)" != "$*" ] || return 0
  command -v mvn >/dev/null || need_apt maven
  command -v javac >/dev/null || need_apt default-jdk-headless
  {
    echo '<project><modelVersion>4.0.0</modelVersion><groupId>x</groupId><artifactId>x</artifactId><version>1</version><dependencies>'
    printf '%s\n' "$@" | while IFS=: read -r group artifact version classifier; do
      echo "<dependency><groupId>$group</groupId><artifactId>$artifact</artifactId><version>$version</version>${classifier:+<classifier>$classifier</classifier>}</dependency>"
    done
    echo '</dependencies></project>'
  } >"$work/pom.xml"
  rm -rf "$folder"
  mvn -B -q -f "$work/pom.xml" dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory="$folder" >&2
  echo "$*" >"$folder/wanted"
}

free_port() {
  python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# Runs a command until it succeeds, for up to two minutes.
wait_for() {
  for _ in $(seq 1200); do
    "$@" && return
    sleep 0.1
  done
  echo "gave up waiting for: $*" >&2
  return 1
}

# Starts sqlsim with these arguments, and sets SQLSIM_PORT.
start_sqlsim() {
  SQLSIM_PORT=$(free_port)
  export SQLSIM_PORT
  "$SQLSIM" --port "$SQLSIM_PORT" --capture-interval-ms 100 "$@" >"$work/sqlsim-$SQLSIM_PORT.out" &
  started+=($!)
  wait_for grep -q ready "$work/sqlsim-$SQLSIM_PORT.out"
}
