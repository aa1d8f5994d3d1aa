.PHONY: demo test test-tunnel test-node chaos soak bench crds lint tools

# Most of a test's time goes to waiting for API servers, so run more of them than there are cores.
TEST_THREADS ?= 6

demo: tools
	cargo build --locked --bin flagship --example demo
	@cargo run --locked --quiet --example demo -- $(if $(ONCE),--once)

test: tools
	cargo test --locked -- --test-threads=$(TEST_THREADS)

test-tunnel: tools
	FLAGSHIP_TEST_TUNNEL=1 cargo test --locked --test e2e -- --test-threads=$(TEST_THREADS) \
		proxy:: token_requestor:: gardener:: acr_pull:: csr_approver::

test-node: tools
	@scripts/tools.sh node >/dev/null
	cargo --config "target.'cfg(unix)'.runner = '$(CURDIR)/scripts/each-in-sandbox.sh'" test --locked --test e2e

chaos: tools
	cargo build --locked --bin flagship --example chaos
	@cargo run --locked --quiet --example chaos -- $(or $(SEED),1)

soak: tools
	cargo build --locked --bin flagship --example chaos
	@cargo run --locked --quiet --example chaos -- soak $(or $(MINUTES),20)

bench: tools
	cargo bench --locked --bench budgets -- $(ONLY)

crds:
	cargo run --locked --quiet --no-default-features -- crds >manifests/base/crds.yaml

lint:
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings

tools:
	@scripts/tools.sh >/dev/null
