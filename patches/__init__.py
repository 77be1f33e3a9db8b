"""The built-in rules, a file for each family of ops. Importing this package registers them."""
