from overspill._commands.cli import program

program()
