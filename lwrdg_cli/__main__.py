import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        # `python -m` puts the working directory first, where a user's random.py would shadow a library.
        sys.path.append(sys.path.pop(0))
    from lwrdg_cli.cli import main

    main(prog_name="lwrdg")
