.PHONY: demo test test-tunnel test-upgrade test-node test-peers chaos soak bench crds lint tools

demo: tools
	cargo build --locked --bin flagship --example demo
	@cargo run --locked --quiet --example demo -- $(if $(ONCE),--once)

test:
	@scripts/test.sh $(ONLY)

test-tunnel:
	@FLAGSHIP_TEST_TUNNEL=1 scripts/test.sh $(or $(ONLY),proxy teams::grants teams::mine token_requestor gardener acr_pull csr_approver)

test-upgrade:
	@scripts/test.sh upgrade::$(ONLY)

test-node: tools
	@scripts/tools.sh node >/dev/null
	@scripts/tools.sh aws >/dev/null
	cargo --config "target.'cfg(unix)'.runner = '$(CURDIR)/scripts/each-in-sandbox.sh'" test --locked --test e2e

test-peers:
	@scripts/test-peers.sh $(ONLY)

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
