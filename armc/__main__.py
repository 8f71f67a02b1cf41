from armc.cli import run

run()
