"""One thin module a command. Each imports the library only when it runs, so help is quick."""
