"""Where and how to connect: addresses, logins and their refusals, hosts and poolers."""
