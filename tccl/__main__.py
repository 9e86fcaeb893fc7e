from tccl.tools.cli import app

app(prog_name="tccl")
