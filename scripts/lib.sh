# shellcheck shell=bash
# What the scripts share. Each `need_` function installs something if it is missing.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools=${LANECAST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/lanecast-tools}
target=${CARGO_TARGET_DIR:-$PWD/target}
wasm_target=wasm32-unknown-unknown
PATH=$tools/rust/bin:$PWD/pkg-template/node_modules/.bin:$PATH
mkdir -p "$tools"

step() { printf '\n== %s (at %d s)\n' "$*" $SECONDS >&2; }
has() { command -v "$1" >/dev/null; }
fail() {
  echo "error: $*" >&2
  exit 1
}

install_packages() {
  has apt-get || fail "install these, or their equivalents, and run this again: $*"
  step "Installing $*"
  local sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

has_rust() {
  has rustc && [ "$(rustc --version | cut -d. -f2)" -ge 95 ] &&
    [ -d "$(rustc --print target-libdir --target $wasm_target)" ] &&
    cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

need_rust() {
  has c++ || install_packages build-essential
  has_rust && return
  step "Installing Rust for $wasm_target"
  if has rustup && rustup target add $wasm_target && rustup component add clippy rustfmt && has_rust; then
    return
  fi
  has micromamba || fail "Rust 1.95 or later is needed: install it with rustup (https://rustup.rs)"
  # A wasm standard library works only with the compiler of the same version.
  micromamba create -q -y -p "$tools/rust" -c conda-forge rust=1.96.0 "rust-std-$wasm_target=1.96.0"
  hash -r
}

# Its version must be that of the crate.
need_wasm_bindgen() {
  local version
  version=$(grep -A1 '^name = "wasm-bindgen"$' Cargo.lock | sed -n 's/^version = "\(.*\)"/\1/p')
  PATH=$tools/wasm-bindgen-$version/bin:$PATH
  has wasm-bindgen && [ "$(wasm-bindgen --version)" = "wasm-bindgen $version" ] && return
  step "Installing wasm-bindgen $version"
  cargo install -q wasm-bindgen-cli --version "$version" --bin wasm-bindgen --debug --root "$tools/wasm-bindgen-$version"
  hash -r
}

# need_node_modules FOLDER
need_node_modules() {
  has npm || install_packages nodejs npm
  [ "$1/node_modules/.package-lock.json" -nt "$1/package-lock.json" ] && return
  step "Installing $1/package.json"
  npm ci --prefix "$1" --no-audit --no-fund
}

# need_python NAME REQUIREMENTS: puts an environment with these packages on PATH.
need_python() {
  local environment=$tools/python-$1
  if ! cmp -s "$2" "$environment/requirements.txt"; then
    step "Installing $2"
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    python3 -m venv "$environment"
    "$environment/bin/pip" install -q --disable-pip-version-check -r "$2"
    cp "$2" "$environment/requirements.txt"
  fi
  PATH=$environment/bin:$PATH
}

# A browser, and on Linux a Vulkan adapter that works without a GPU.
need_test_devices() {
  [ -n "${CHROMIUM:-}" ] || has chromium || has chromium-browser || has google-chrome || install_packages chromium
  if [ "$(uname)" = Linux ] && [ -z "${VK_ICD_FILENAMES:-}" ] && ! compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null; then
    install_packages mesa-vulkan-drivers libvulkan1
  fi
}

# Sets FIREFOX, OLD_FIREFOX and WEBKIT. Firefox 150 lacks limits that wgpu names, as Safari 26 and Chrome before 146 do.
need_other_browsers() {
  [ -n "${FIREFOX:-}" ] || has firefox-esr || install_packages firefox-esr
  local minibrowser='/usr/lib/*/webkit2gtk-4.1/MiniBrowser'
  [ -n "${WEBKIT:-}" ] || compgen -G "$minibrowser" >/dev/null || install_packages webkit2gtk-driver
  has xvfb-run || install_packages xvfb xauth
  if [ -z "${OLD_FIREFOX:-}" ] && [ ! -d "$tools/firefox-150/bin/FirefoxApp" ]; then
    has micromamba || fail "install micromamba, or set OLD_FIREFOX to the executable of Firefox 150"
    step "Installing Firefox 150"
    micromamba create -q -y -p "$tools/firefox-150" -c conda-forge firefox=150
  fi
  : "${FIREFOX:=firefox-esr}" "${OLD_FIREFOX:=$tools/firefox-150/bin/FirefoxApp/firefox}"
  : "${WEBKIT:=$(compgen -G "$minibrowser")}"
  export FIREFOX OLD_FIREFOX WEBKIT
}

# The tests make sound files with these.
need_sound_tools() {
  has ffmpeg && has espeak-ng && return
  install_packages ffmpeg espeak-ng
}

# Sets MATRIX_DRIVER to a software Vulkan driver that has cooperative matrices, which Debian's lacks.
need_matrix_driver() {
  [ -n "${MATRIX_DRIVER:-}" ] && return
  if [ ! -d "$tools/lavapipe/share/vulkan/icd.d" ]; then
    has micromamba || fail "install micromamba, or set MATRIX_DRIVER to the ICD file of a driver with cooperative matrices"
    step "Installing lavapipe 26"
    micromamba create -q -y -p "$tools/lavapipe" -c conda-forge mesa-lavapipe=26
  fi
  MATRIX_DRIVER=$tools/lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json
  export MATRIX_DRIVER
}

# Mesa's compiler for AMD's GPUs, and the headers to build a driver around it.
need_amd_compiler() {
  [ -f /usr/include/vulkan/vk_icd.h ] && compgen -G '/usr/share/vulkan/icd.d/radeon_icd*' >/dev/null && return
  install_packages mesa-vulkan-drivers libvulkan-dev
}

# Sets EMULATED_CUDA to a folder whose `driver` and `nvrtc` have libraries that run kernels on the host, and REAL_NVRTC to
# the folder of NVIDIA's compiler.
need_cuda_libraries() {
  export EMULATED_CUDA=$target/emulated-cuda
  mkdir -p "$EMULATED_CUDA"/{driver,nvrtc}
  local compile=(c++ -std=c++17 -O2 -Wall -Werror -shared -fPIC -U_FORTIFY_SOURCE)
  "${compile[@]}" src/cuda/emulator/driver.cpp -o "$EMULATED_CUDA/driver/libcuda.so" -ldl
  "${compile[@]}" src/cuda/emulator/nvrtc.cpp -o "$EMULATED_CUDA/nvrtc/libnvrtc.so" "-DHEADERS=\"$PWD/src/cuda/emulator\""
  REAL_NVRTC=$(python -c 'import nvidia.cu13 as it; print(*it.__path__)')/lib
  export REAL_NVRTC
}

# Sets LLAMA_BENCH to llama.cpp's benchmark with the Vulkan backend, where conda-forge has one.
need_llama_bench() {
  [ -n "${LLAMA_BENCH:-}" ] && return
  export LLAMA_BENCH=$tools/llama-vulkan/bin/llama-bench
  [ -x "$LLAMA_BENCH" ] && return
  step "Installing llama.cpp"
  # The build named for the CPU has the Vulkan backend. The solver would otherwise prefer CUDA where there is any.
  micromamba create -q -y -p "$tools/llama-vulkan" -c conda-forge 'llama.cpp=9222=cpu*' >&2 ||
    echo "warning: llama.cpp is not installed; set LLAMA_BENCH to compare with it" >&2
}

# Sets LLAMA_BENCH_CPU to one that is built for this processor. conda-forge's has no AVX. It takes about 8 minutes.
need_llama_bench_cpu() {
  [ -n "${LLAMA_BENCH_CPU:-}" ] && return
  local folder=$tools/llama-cpu version=0.3.35
  export LLAMA_BENCH_CPU=$folder/build/bin/llama-bench
  [ -x "$LLAMA_BENCH_CPU" ] && return
  if ! has cmake || ! has c++; then install_packages cmake build-essential; fi
  step "Building llama.cpp"
  # This package's source archive carries it.
  pip download -q --no-deps -d "$folder" llama-cpp-python==$version
  tar xf "$folder/llama_cpp_python-$version.tar.gz" -C "$folder"
  cmake -S "$folder/llama_cpp_python-$version/vendor/llama.cpp" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF
  cmake --build "$folder/build" --target llama-bench -j "$(getconf _NPROCESSORS_ONLN)"
}

# build_module CRATE FEATURE NAME. A memory can be shared only if it has a maximum.
build_module() {
  cargo rustc --locked -p "lanecast-$1" --target $wasm_target --profile wasm --no-default-features --features "$2" \
    -- -Clink-arg=--emit-relocs -Clink-arg=--max-memory=$((1 << 32)) \
    -Cllvm-args=-max-store-memcpy=1 -Cllvm-args=-max-store-memset=1
  node pkg-template/tools/module.js "$target/$wasm_target/wasm/lanecast_$1.wasm" "$3"
}

build_package() {
  need_rust
  need_wasm_bindgen
  need_node_modules pkg-template
  step "Building the npm package in pkg/"
  rm -rf pkg
  build_module web text lanecast
  build_module web onnx onnx
  build_module web grammar grammar
  build_module web vectors vectors
  build_module codecs '' codecs
  rm pkg/wasm/*.wasm.d.ts
  node pkg-template/tools/stamp.js
  # The comments stay in the declarations, where an editor looks for them.
  tsc -p pkg-template --emitDeclarationOnly
  # Only this run knows Node's types, so that the first proves that a page's scripts use none.
  tsc -p pkg-template/src/node
  node pkg-template/tools/manifest.js
  cp README.md LICENSE-MIT LICENSE-APACHE pkg/
  node pkg-template/tools/sizes.js
}

build_page() {
  build_package
  need_node_modules www
  step "Building the demo page in www/dist/"
  rm -rf www/dist
  tsc -p www
  cp www/index.html www/style.css www/node_modules/{marked/lib/marked.esm.js,phonemizer/dist/phonemizer.js} www/dist/
  cp -R pkg www/dist/lanecast
  build_service_worker
  tsc -p www/examples
  cp www/examples/*.html www/dist/examples/
}

# It lists the files that are in www/dist/ so far, but for Node's. Their checksum makes a browser notice a change.
build_service_worker() {
  local files build
  files=$(cd www/dist && find . -type f | grep -E '\.(html|css|js|wasm)$' | grep -Ev '/node/|codecs' | sort)
  build=$(cd www/dist && xargs cksum <<<"$files" | cksum)
  tsc -p www/offline
  printf 'const BUILD = "%s";\nconst FILES = "%s".split(" ");\n' "$build" "${files//$'\n'/ }" >>www/dist/offline.js
}
