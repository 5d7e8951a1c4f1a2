"""Every use of another library's private names. tests/trainer/api/test_private.py has a case for each of them."""
