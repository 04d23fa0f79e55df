from ranks import close_pools


def pytest_sessionfinish():
    close_pools()
