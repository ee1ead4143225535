from overspill._cli import program

program()
