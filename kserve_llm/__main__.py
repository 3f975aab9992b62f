"""`python -m kserve_llm`."""

from kserve_llm.host.cli import main

if __name__ == "__main__":
    main()
