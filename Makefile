# Most tests wait on servers, so more run at once than there are cores.
export RUST_TEST_THREADS ?= 4
TARGET := $(or $(CARGO_TARGET_DIR),target)

# Any recent Go fetches the toolchain that go.mod names.
GO := GOTOOLCHAIN=auto CGO_ENABLED=0 $(CURDIR)/target/tools/bin/go
GO_MODULES := benches/goclient examples/controller tests/go

# BINARY names another build for `image` and `release` to take.
RELEASE_BINARY := $(TARGET)/release/fleetgate
BINARY ?= $(RELEASE_BINARY)
ARCHIVE := target/fleetgate.oci.tar

.PHONY: build build-pgo image release licences demo test test-go test-node test-browser test-balancers test-k9s test-managers \
	test-botocore test-install test-fuzz-seeds bench bench-example fuzz lint schema example-controller

build:
	cargo build --locked --release --bin fleetgate

build-pgo:
	scripts/build-pgo.sh

image: $(if $(filter $(RELEASE_BINARY),$(BINARY)),build)
	scripts/install-packages.sh umoci
	scripts/image.sh $(BINARY) $(ARCHIVE)

release: image
	scripts/install-tools.sh helm syft
	scripts/release.sh $(BINARY) $(ARCHIVE) target/dist

demo:
	scripts/install-tools.sh etcd kube-apiserver kubectl
	cargo build --locked --bin fleetgate --example demo
	@$(TARGET)/debug/examples/demo $(TARGET)/debug/fleetgate

test:
	scripts/install-tools.sh etcd kube-apiserver kube-scheduler kubectl helm openssl promtool
	cargo test --locked

# TESTS is a pattern for the names of the tests to run.
test-go: example-controller
	scripts/install-tools.sh kube-apiserver
	scripts/install-python.sh kubernetes==37.0.3
	cargo build --locked --bin fleetgate --example kube-rs-client
	$(GO) -C tests/go test -count=1 -vet=off -timeout=15m -run='$(TESTS)' .

example-controller:
	scripts/install-tools.sh go
	$(GO) -C examples/controller build -o $(CURDIR)/target/go/controller .

# Needs root. Everything runs in namespaces of its own. Unless BINARY is given, the image has the
# debug build.
test-node: example-controller
	cargo build --locked --bin fleetgate --example demo
	$(MAKE) image BINARY=$(if $(filter $(RELEASE_BINARY),$(BINARY)),$(TARGET)/debug/fleetgate,$(BINARY))
	scripts/install-packages.sh containerd runc busybox-static iproute2
	scripts/install-tools.sh etcd kube-apiserver kubectl kubelet helm
	scripts/install-python.sh kubernetes==37.0.3
	cargo test --locked --test node --config "target.'cfg(unix)'.runner='scripts/node-sandbox.sh'"

test-browser:
	scripts/install-packages.sh chromium
	scripts/install-tools.sh etcd kube-apiserver kubectl
	cargo test --locked --test browser

test-balancers:
	scripts/install-packages.sh nghttp2-proxy
	scripts/install-tools.sh etcd kube-apiserver nginx
	cargo test --locked --test balancers

test-k9s:
	scripts/install-tools.sh etcd kube-apiserver kubectl helm k9s
	cargo test --locked --test k9s

# MANAGERS is a folder with the managers' programs and CRDs, as tests/README.md describes.
test-managers:
	@test -d '$(MANAGERS)' || { echo 'usage: make test-managers MANAGERS=FOLDER [TESTS=NAME]' >&2; exit 2; }
	scripts/install-packages.sh git iproute2 redis-server
	scripts/install-tools.sh etcd kube-apiserver kubectl helm
	FLEETGATE_MANAGERS='$(abspath $(MANAGERS))' cargo test --locked --test managers \
		--config "target.'cfg(unix)'.runner='scripts/loopback-only.sh'" -- --test-threads=1 --nocapture $(TESTS)

# With --examples, the targets share the dependencies that the tests have built.
test-fuzz-seeds:
	cargo build --locked --workspace --bins --examples
	for seeds in fuzz/seeds/*; do $(TARGET)/debug/$${seeds##*/} $$seeds/* || exit; done

test-botocore:
	scripts/install-python.sh botocore==1.45.8
	AWS_EC2_METADATA_DISABLED=true target/tools/python/bin/python tests/botocore/presign.py | diff tests/botocore/presigned.json -

test-install:
	scripts/install-tools.sh etcd kube-apiserver kubectl
	scripts/test-install.sh

# benches/README.md lists the SUITES. PROFILE=quick builds sooner.
bench:
	scripts/install-packages.sh haproxy nghttp2-client valgrind
	scripts/install-tools.sh etcd kube-apiserver kubectl nginx helm traefik go
	$(GO) -C benches/goclient build -o $(CURDIR)/target/go/goclient .
	$(if $(filter direct%,$(SUITES)),scripts/install-python.sh kubernetes==37.0.3)
	cargo bench --locked --profile $(or $(PROFILE),release) --bench bench -- $(SUITES)

bench-example: build example-controller
	scripts/install-tools.sh kube-apiserver
	FLEETGATE_BINARY=$(abspath $(RELEASE_BINARY)) $(GO) -C tests/go test -vet=off -run='^$$' -bench=. -benchtime=20x .

fuzz:
	scripts/fuzz.sh $(or $(INPUTS),1000000) $(TARGETS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --test node --test browser --test balancers \
		--test k9s --test managers -- -D warnings
	scripts/install-tools.sh go
	for module in $(GO_MODULES); do $(GO) -C $$module vet ./... || exit; done
	"$$($(GO) -C tests/go env GOROOT)/bin/gofmt" -d $(GO_MODULES)
	scripts/install-packages.sh shellcheck
	shellcheck .ci/run scripts/*.sh
	scripts/install-python.sh ruff==0.17.8
	target/tools/python/bin/ruff check --no-cache tests
	target/tools/python/bin/ruff format --no-cache --check tests
	scripts/install-tools.sh actionlint
	target/tools/bin/actionlint .github/workflows/*.yaml

licences:
	scripts/install-tools.sh cargo-deny
	target/tools/bin/cargo-deny --locked check licenses

schema:
	cargo run --locked --quiet -- schema > config/schema.json
