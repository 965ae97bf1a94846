def test_parts_are_made_once_for_each_process_and_told_of_forks_and_the_exit(script):
    text = """
        import os, sys
        from cachetune.core.process import Part
        own = Part(lambda name: [name], at_fork=lambda part: print("fork", part, flush=True), at_exit=print)
        shared = Part(list, inherited=True)
        own("a").append(1)
        shared().append(2)
        if os.fork() == 0:
            print("child", own("a"), shared(), flush=True)
            os._exit(0)
        os.wait()
        print("parent", own("a"), own("b"))
    """
    assert script(text).stdout.splitlines() == [
        "fork ['a', 1]",
        "child ['a'] [2]",
        "parent ['a', 1] ['b']",
        "['a', 1]",
        "['b']",
    ]
