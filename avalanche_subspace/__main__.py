from avalanche_subspace.experiments.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
