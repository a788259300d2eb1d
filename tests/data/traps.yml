# Each trap is a change that breaks a test which a naive record would leave out.
#
# `<<old|new>>` marks the change. It breaks each `test_hit...`, and `test_miss...` cannot see it.
# `test_user` passes, but must run for the change to break anything.
# `code` is the module `m`, MODULE its dotted name, and NAME the trap's. support/traps.py has the rest.
# `reasons` has the last words of the reason that some of its tests must be given.


# Names.
body:
  reasons:
    test_hit: f in eng/body.py changed; during the test, its process uses that function
  code: |
    def f(): return <<1|2>>
branch:
  code: |
    def f(): return <<1|2>>
    def g(): return 0
    def pick(x): return f() if x else g()
  tests: |
    def test_hit(): assert m.pick(1) == 1
    def test_miss_other(): assert m.pick(0) == 0
constant:
  reasons:
    test_hit: X in eng/constant.py changed; during the test, its process uses f in eng/constant.py, which mentions X
  code: |
    X = <<1|2>>
    def f(): return X
derived:
  code: |
    import re
    X = <<1|2>>
    Y = dict(a=[X])
    Z = re.compile(str(Y['a'][0]))
    def f(): return int(Z.pattern)
made:
  code: |
    def make(n): return [n]
    X = make(<<1|2>>)
    def f(): return X[0]
read_by_test:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(): assert m.X == 1
reexported:
  code: |
    from .origin_a import X as Y
  tests: |
    def test_hit(): assert m.Y == 1
  more:
    eng/origin_a.py: |
      X = <<1|2>>
hiding_the_stdlib:
  tests: |
    import sched
    def test_hit(): assert sched.X == 1
  more:
    tests/sched.py: |
      X = <<1|2>>
module_docstring:
  code: |
    """<<1|2>>"""
    from .origin_doc import g
    def f(): return int(__doc__)
    def h(): return g()
    if False: g()
  tests: |
    def test_hit(): assert m.f() == 1
    def test_miss_other(): assert m.h() == 0
  more:
    eng/origin_doc.py: |
      def g(): return 0
star:
  code: |
    from .origin_b import *
    def f(): return X
  more:
    eng/origin_b.py: |
      X = <<1|2>>
dunder_all:
  code: |
    X = 1
    from .origin_c import *
    def f(): return X
  more:
    eng/origin_c.py: |
      X = 2
      __all__ = [<<|'X'>>]
module_alias:
  code: |
    from . import origin_d as d
  tests: |
    def test_hit(): assert m.d.X == 1
  more:
    eng/origin_d.py: |
      X = <<1|2>>
inner_import:
  code: |
    def f():
        from .origin_e import X
        return X
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
  more:
    eng/origin_e.py: |
      X = <<1|2>>
other_import:
  code: |
    from math import <<floor|ceil>> as r
    def f(): return r(1.5)
shadowed:
  code: |
    <<|def len(x): return 2>>
    def f(): return len([0])
deleted:
  reaches_all: true
  code: |
    <<def g(): return 1|>>
    def f(): return g()
reordered:
  code: |
    X = 1
    <<Y = X
    X = 2|X = 2
    Y = X>>
    def f(): return Y
guarded:
  code: |
    import sys
    if sys.maxsize <<!=|==>> 0:
        X = 1
    else:
        X = 2
    def f(): return X
tried:
  code: |
    try:
        import <<json|no_such>> as j
        X = 1
    except ImportError:
        X = 2
    def f(): return X
  reaches_all: true
default:
  code: |
    def f(x=<<1|2>>): return x
default_name:
  code: |
    X = <<1|2>>
    def f(x=X): return x
default_that_is_inspected:
  code: |
    X = <<1|2>>
    def f(x=X): pass
  tests: |
    def test_hit(): assert m.f.__defaults__ == (1,)
lambda_:
  code: |
    X = <<1|2>>
    f = lambda: X
never_entered:
  code: |
    def f(<<|x>>): pass
  tests: |
    def test_hit():
        with pytest.raises(TypeError): m.f(1)
docstring:
  code: |
    def f():
        '<<a|b>>'
        return 1
  tests: |
    def test_hit(): assert m.f.__doc__ == 'a'
decorator_s_docstring:
  code: |
    def keep(given):
        given.help = getattr(given, "__d" + "oc__")
        return given
    @keep
    def g(): "<<a|b>>"
    def f(): return g.help
  tests: |
    def test_hit(): assert m.f() == "a"

# Names that code looks up as it runs.
by_getattr:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(): assert getattr(m, chr(88)) == 1
by_vars:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(): assert m.__dict__[chr(88)] == 1
by_globals:
  code: |
    X = <<1|2>>
    def f(): return globals()[chr(88)]
by_string:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(monkeypatch): assert __import__('importlib').import_module('MODULE').X == 1
patched:
  reaches_all: true
  code: |
    <<X = 1|>>
  tests: |
    def test_hit(monkeypatch): monkeypatch.setattr('MODULE.X', 3)

# Classes.
attribute:
  code: |
    class A:
        x = <<1|2>>
    class B(A): pass
    def f(): return B().x
override:
  code: |
    class A:
        def g(self): return 1
    class B(A):
        <<pass|def g(self): return 2>>
    def f(): return B().g()
field:
  code: |
    import dataclasses as d
    @d.dataclass
    class A:
        x: int = <<1|2>>
    def f(): return d.astuple(A())[0]
member:
  code: |
    import enum
    class A(enum.Enum):
        X = 1
        <<|Y = 2>>
    def f(): return len(A)
descriptor:
  code: |
    class A:
        <<@property|>>
        def x(self): return 1
    def f(): return A().x
setter:
  code: |
    class A:
        @property
        def x(self): return self.y
        @x.setter
        def x(self, v): self.y = v<<|+1>>
    def f():
        a = A(); a.x = 1
        return a.x
tidy_hook:
  code: |
    class A:
        def __init_subclass__(cls): cls.y = cls.x
    class B(A):
        x = <<1|2>>
    def f(): return B.y
subclasses:
  code: |
    class A: pass
    class B(A): pass
    <<|class C(A): pass>>
    def f(): return len(A.__subclasses__())

# What is done at import.
computed:
  reasons:
    test_miss: the collection or set-up of all tests uses that function
  code: |
    def compute(): return <<1|2>>
    X = compute()
    def f(): return X
  reaches_all: true
registered:
  code: |
    R = {}
    def register(n): return lambda g: R.setdefault(n, g)
    @register(<<'a'|'b'>>)
    def g(): return 1
    def f(): return R['a']()
  reaches_all: true
hooked:
  code: |
    R = []
    class A:
        def __init_subclass__(c): R.append(c)
    class B(A): pass
    class C(B):
        x = <<1|2>>
    def f(): return R[1].x
  reaches_all: true
mutated:
  code: |
    R = [0]
    S = R
    S[0] = <<1|2>>
    def f(): return R[0]
  reaches_all: true
environ:
  reasons:
    test_miss: eng/environ.py is imported before or during the test
  code: |
    import os
    os.environ['NAME'] = '<<1|2>>'
  tests: |
    def test_hit(): assert os.environ['NAME'] == '1'
  reaches_all: true
unused_import:
  code: |
    <<from . import plugin_a|>>
  tests: |
    def test_hit(): assert 'NAME' in os.environ
  more:
    eng/plugin_a.py: |
      import os
      os.environ['NAME'] = '1'
  reaches_all: true
new_import:
  code: |
    <<|from . import plugin_b>>
  tests: |
    def test_hit(): assert 'NAME' not in os.environ
  more:
    eng/plugin_b.py: |
      import os
      os.environ['NAME'] = '1'
  reaches_all: true
import_order:
  code: |
    from . import <<plugin_c, plugin_d|plugin_d, plugin_c>>
  tests: |
    def test_hit(): assert os.environ['NAME'] == 'd'
  more:
    eng/plugin_c.py: |
      import os
      os.environ['NAME'] = 'c'
    eng/plugin_d.py: |
      import os
      os.environ['NAME'] = 'd'
  reaches_all: true

# Other processes and threads.
child:
  reasons:
    test_hit: another process or an earlier test that uses that function
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): subprocess.run([sys.executable, '-c', 'import MODULE as m; assert m.f() == 1'], check=True)
child_name:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(): subprocess.run([sys.executable, '-c', 'import MODULE as m; assert m.X == 1'], check=True)
written_script:
  code: |
    X = <<1|2>>
  tests: |
    def test_hit(tmp_path):
        (tmp_path / "a.py").write_text("import MODULE as m; assert m.X == 1")
        subprocess.run([sys.executable, tmp_path / "a.py"], check=True, env=os.environ | {"PYTHONPATH": "."})
launcher:
  code: |
    def f(): return <<1|2>>
  tests: |
    @pytest.fixture(scope="module")
    def launched(tmp_path_factory):
        script = tmp_path_factory.mktemp("bin") / "launch"
        script.write_text(f"#!{sys.executable} -u\nimport MODULE as m; assert m.f() == 1")
        script.chmod(0o755)
        return subprocess.Popen([script, "--ranks", "2"], env=os.environ | {"PYTHONPATH": "."})
    def test_hit(launched): assert launched.wait() == 0
grandchild:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): assert not os.system(f"bash -c '{sys.executable} -I {os.getcwd()}/NAME.py'")
  more:
    grandchild.py: |
      import sys; sys.path.append('.')
      import MODULE as m; assert m.f() == 1
spawned:
  code: |
    def f(): return <<1|2>>
    def g(): assert f() == 1
  tests: |
    @pytest.mark.parametrize("how", ["spawn", "fork"])
    def test_hit(how):
        child = multiprocessing.get_context(how).Process(target=m.g)
        child.start(), child.join()
        assert child.exitcode == 0
killed:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit():
        line = "import MODULE as m, time; print(m.f(), flush=True); time.sleep(99)"
        with subprocess.Popen([sys.executable, "-c", line], stdout=-1) as child:
            said = child.stdout.readline()
            child.kill()
        assert int(said) == 1
server:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_miss_before(): pass
    @pytest.fixture(scope="module")
    def server():
        line = "import MODULE as m, sys\nfor _ in sys.stdin: print(m.f(), flush=True)"
        with subprocess.Popen([sys.executable, "-c", line], stdin=-1, stdout=-1, bufsize=0) as child:
            yield child
    @pytest.mark.parametrize("turn", [1, 2])
    def test_hit(server, turn):
        server.stdin.write(b"\n")
        assert int(server.stdout.readline()) == 1
  spares: false
thread:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit():
        got = []
        thread = threading.Thread(target=lambda: got.append(m.f()))
        thread.start(), thread.join()
        assert got == [1]
bare_child:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): subprocess.run([sys.executable, '-c', 'import MODULE as m; assert m.f() == 1'], check=True, env={})
siteless_child:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): subprocess.run([sys.executable, '-S', '-c', 'import MODULE as m; assert m.f() == 1'], check=True)
silent_beside_heard:
  code: |
    def f(): return <<1|2>>
  tests: |
    SILENT = f"{sys.executable} -S -c 'import MODULE as m; assert m.f() == 1'"
    def spawn():
        child = multiprocessing.get_context("spawn").Process(target=int)
        child.start(), child.join()
    def two_pythons(): os.system(f"{sys.executable} -V; {sys.executable} -c 1; {sys.executable} -c 2")
    def test_hit_directly():
        subprocess.run([sys.executable, '-S', '-c', 'import MODULE as m; assert m.f() == 1'], check=True)
        two_pythons()
    def test_hit_beside_a_spawn():
        assert not os.system(SILENT)
        spawn()
    def test_hit_before_others(): assert not os.system(SILENT)
    def test_miss_later(): two_pythons()
  spares: false
unheard:
  code: |
    def f(): return <<1|2>>
  tests: |
    LINE = "import MODULE as m; assert m.f() == 1"
    def test_hit_tool(tmp_path):
        (tmp_path / "tool").write_text(f"#!{sys.executable}\nimport sys; sys.path += ['.']; {LINE}")
        (tmp_path / "tool").chmod(0o755)
        subprocess.run("tool", shell=True, check=True, env={"PATH": str(tmp_path)})
    def test_hit_variable():
        subprocess.run(f"$P -Sc '{LINE}'", shell=True, check=True, env=os.environ | {"P": sys.executable})
    def test_hit_renamed(): subprocess.run(["worker", "-Sc", LINE], executable=sys.executable, check=True)
late_rank:
  code: |
    def f(): return <<1|2>>
  tests: |
    LAUNCH = """
    import subprocess, sys
    input()
    rank = [sys.executable, "-c", "import MODULE as m; print(m.f())"]
    subprocess.run(["sh", "-c", '"$@"; true', "sh", *rank] if sys.argv[1] == "shell" else rank)
    """
    @pytest.fixture(scope="module", params=["directly", "shell"])
    def job(request): return subprocess.Popen([sys.executable, "-c", LAUNCH, request.param], stdin=-1, stdout=-1, bufsize=0)
    def test_miss_waiting(job):
        job.stdin.write(b"\n")
        job.wait()
    def test_hit(job): assert int(job.stdout.read()) == 1
  spares: false
late_fork:
  code: |
    def f(): return <<1|2>>
  tests: |
    LAUNCH = "import os, MODULE as m; input(); os.wait() if os.fork() else print(m.f())"
    @pytest.fixture(scope="module")
    def job(): return subprocess.Popen([sys.executable, "-c", LAUNCH], stdin=-1, stdout=-1, bufsize=0)
    def test_miss_waiting(job):
        job.stdin.write(b"\n")
        job.wait()
    def test_hit(job): assert int(job.stdout.read()) == 1
  spares: false
cached_program:
  code: |
    def f(): return <<1|2>>
  tests: |
    @functools.cache
    def ask(): return int(subprocess.check_output(["sh"], input=f"{sys.executable} -c 'import MODULE as m; print(m.f())'".encode()))
    def test_hit_first(): assert ask() == 1
    def test_hit_second(): assert ask() == 1
bare_spawn:
  code: |
    def f(): return <<1|2>>
    def g(): assert f() == 1
  tests: |
    def test_hit(monkeypatch):
        monkeypatch.delenv("NOX_TIERS_USAGE", raising=False)
        child = multiprocessing.get_context("spawn").Process(target=m.g)
        child.start(), child.join()
        assert child.exitcode == 0
traced:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit():
        ours = sys.gettrace()
        sys.settrace(lambda *_: None)
        try: assert m.f() == 1
        finally: sys.settrace(ours)

# What an earlier test has computed and cached.
cached:
  reasons:
    test_hit_first: during the test, its process uses that function
    test_hit_second: another process or an earlier test that uses that function
  code: |
    import functools
    def compute(): return <<1|2>>
    @functools.cache
    def f(): return compute()
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
wrapped:
  code: |
    import functools
    def compute(): return <<1|2>>
    f = functools.cache(compute)
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
lazy_global:
  code: |
    def compute(): return <<1|2>>
    X = None
    def f():
        global X
        if X is None: X = compute()
        return X
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
lazy_table:
  code: |
    def compute(): return <<1|2>>
    T = {}
    def f():
        if not T: T[0] = globals()['comp' + 'ute']()
        return T[0]
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
lazy_object:
  code: |
    def compute(): return <<1|2>>
    class A:
        x = None
        def load(self): self.x = compute()
        def loaded(self):
            if not self.x: self.load()
            return self.x
    a = A()
    def f(): return a.loaded()
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
lazy_through_a_helper:
  code: |
    class A:
        x = None
        def load(self): self.x = <<1|2>>
        def start(self): self.load()
        def started(self):
            if not self.x: self.start()
            return self.x
    a = A()
    def f(): return a.started()
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
cache_object:
  code: |
    from .cache_class import Cache
    cache = Cache()
    def compute(): return <<1|2>>
    def f():
        if not cache.get(0): cache.set(0, compute())
        return cache.get(0)
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
  more:
    eng/cache_class.py: |
      class Cache(dict):
          def set(self, key, value): self[key] = value
cached_child:
  code: |
    import functools, subprocess, sys
    def compute(): return <<1|2>>
    @functools.cache
    def f(): return int(subprocess.check_output([sys.executable, '-c', 'import MODULE as m; print(m.compute())']))
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
cached_pool:
  code: |
    import functools, multiprocessing
    def compute(): return <<1|2>>
    def work(): return globals()["comp" + "ute"]()
    @functools.cache
    def f(how):
        with multiprocessing.get_context(how).Pool(1) as pool:
            return pool.apply(work)
  tests: |
    @pytest.mark.parametrize("how", ["fork", "fork", "spawn", "spawn"])
    def test_hit(how): assert m.f(how) == 1
module_fixture:
  reasons:
    test_hit_first: another process or an earlier test that uses that function
    test_hit_second: another process or an earlier test that uses that function
  code: |
    def f(): return <<1|2>>
  tests: |
    @pytest.fixture(scope="module")
    def value(): return m.f()
    def test_hit_first(value): assert value == 1
    def test_hit_second(request): assert request.getfixturevalue("value") == 1
fixture_teardown:
  reasons:
    Test::test_user: another process or an earlier test that uses that function
  code: |
    def f(): return <<1|2>>
  tests: |
    @pytest.fixture(scope="class")
    def checked():
        yield
        assert m.f() == 1
    class Test:
        def test_user(self, checked): pass
        def test_hit_as_the_last(self): pass
class_setup:
  code: |
    def f(): return <<1|2>>
  tests: |
    class Test(unittest.TestCase):
        @classmethod
        def setUpClass(cls): cls.value = m.f()
        def test_hit_first(self): assert self.value == 1
        def test_hit_second(self): assert self.value == 1

# Files.
data:
  code: |
    def f(): return int(open('eng/NAME.txt').read())
  more:
    eng/data.txt: |
      <<1|2>>
cached_data:
  code: |
    import functools
    @functools.cache
    def f(): return int(open('eng/NAME.txt').read())
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
  more:
    eng/cached_data.txt: |
      <<1|2>>
catted:
  tests: |
    def test_hit(): assert int(subprocess.check_output('cat eng/NAME.txt', shell=True)) == 1
  more:
    eng/catted.txt: |
      <<1|2>>
kernel:
  tests: |
    def test_hit(): assert '1' in open('eng/NAME.cu').read()
  more:
    eng/kernel.cu: |
      <<1|2>>
  reaches_all: true
as_text:
  reasons:
    test_hit: during the test, its process reads eng/as_text.py or names it to a program
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): assert 'return 1' in open(m.__file__).read()
compiled:
  code: |
    import inspect
    def kernel(): return <<1|2>>
    def f():
        names = {}
        exec(inspect.getsource(kernel), names)
        return names['kernel']()
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
inlined:
  code: |
    def inner(): return <<1|2>>
    def outer(): pass
    def f(): return compiler.run(outer, globals()["in" + "ner"])
    import inlining as compiler
  tests: |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
  more:
    .site-packages/inlining.py: |
      import inspect
      known = {}
      def run(outer, inner):
          if outer not in known:
              known[outer] = inspect.getsource(outer) and int(inspect.getsource(inner).split()[-1])
          outer()
          return known[outer]
jitted:
  code: |
    import inspect
    def jit(g):
        value = int(inspect.getsource(g).split()[-1])
        return lambda: value
    @jit
    def f(): return <<1|2>>
  reaches_all: true

# pytest's own ways.
parameters:
  code: |
    X = <<1|2>>
  tests: |
    @pytest.mark.parametrize('x', [m.X], ids=['x'])
    def test_hit(x): assert x == 1
unskipped:
  code: |
    X = <<True|False>>
  tests: |
    class Test:
        @pytest.mark.skipif(m.X, reason='')
        def test_hit(self): assert False
new_fixture:
  tests: |
    <<|@pytest.fixture(autouse=True)
    def bad(monkeypatch): monkeypatch.setenv('NAME', '1')>>
    def test_hit(): assert 'NAME' not in os.environ
  spares: false
imported_fixture:
  code: |
    import pytest
    @pytest.fixture(autouse=True)
    def good(monkeypatch): monkeypatch.setenv('NAME', '1')
  tests: |
    <<from MODULE import good|>>
    def test_hit(): assert 'NAME' in os.environ
  spares: false
gains_fixture:
  tests: |
    import asking
    from unittest import mock
    pytest_plugins = ["asking"]
    @asking.decorate
    def test_hit(<<|no_such_fixture>>): pass
    class TestPatched:
        @mock.patch("os.getlogin")
        def test_hit_patched(self, login<<|, no_such_fixture>>): pass
  more:
    .site-packages/asking.py: |
      import inspect
      def decorate(test): return inspect.signature(test) and test
      def pytest_collection_modifyitems(items): [inspect.signature(item.function) for item in items]
signature_of_a_test:
  tests: |
    def test_miss_read(<<|tmp_path>>): pass
    SIGNATURES = [inspect.signature(globals()["test_miss" + "_read"])]
    def test_hit(): assert not SIGNATURES[0].parameters
  reaches_all: true
module_mark:
  tests: |
    import warnings
    <<|pytestmark = pytest.mark.filterwarnings('error')>>
    def test_hit(): warnings.warn('x')
  spares: false
overriding_test:
  tests: |
    class Base:
        def test_hit(self): pass
    class Test(Base):
        <<pass|def test_hit(self): assert False>>
not_xfailed:
  tests: |
    class Test:
        <<@pytest.mark.xfail(run=False)|>>
        def test_hit(self): assert False

# What is filled on first use, by another function.
lazy_registry:
  code: |
    from .filler import MODELS, load_all
    def f():
        if not MODELS: load_all()
        return MODELS["a"]
  tests: &twice |
    def test_hit_first(): assert m.f() == 1
    def test_hit_second(): assert m.f() == 1
  more:
    eng/filler.py: |
      MODELS = {}
      def build(): return <<1|2>>
      def load_all(): MODELS["a"] = build()
lazy_setter:
  code: |
    X = None
    def build(): return <<1|2>>
    def put(x):
        global X
        X = x
    def init(): put(build())
    def f():
        if X is None: init()
        return X
  tests: *twice
missing_key:
  code: |
    def build(): return <<1|2>>
    class Table(dict):
        def __missing__(self, key):
            self[key] = found = build()
            return found
    T = Table()
    def f(): return T[0]
  tests: *twice
second_caller:
  code: |
    import functools
    B = {}
    def build(): return <<1|2>>
    @functools.cache
    def f(): return B["a"]()
  tests: |
    def test_hit_first():
        m.B["a"] = m.build
        assert m.build() and m.f() == 1
    def test_hit_second(): assert m.f() == 1
busy_callee:
  code: |
    import functools
    def build(): return <<1|2>>
    @functools.cache
    def f(): return build()
  tests: |
    def test_hit_first(): assert all(m.build() for _ in range(99)) and m.f() == 1
    def test_hit_second(): assert m.f() == 1
pooled_callee:
  code: |
    import concurrent.futures, functools
    def build(): return <<1|2>>
    @functools.cache
    def f():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(build).result()
  tests: *twice
nested_caches:
  code: |
    import functools
    def build(): return <<1|2>>
    @functools.cache
    def inner(): return build()
    @functools.cache
    def f(): return inner()
  tests: |
    def test_hit_first(): assert m.inner() == 1
    def test_hit_second(): assert m.f() == 1
    def test_hit_third(): assert m.f() == 1
forked_hit:
  code: |
    import functools
    def build(): return <<1|2>>
    @functools.cache
    def f(): return build()
    def check(): assert f() == 1
  tests: |
    def test_hit_first(): m.check()
    def test_hit_second():
        child = multiprocessing.get_context("fork").Process(target=m.check)
        child.start(), child.join()
        assert child.exitcode == 0

# Libraries that keep what they are handed.
route:
  code: |
    from keeping import App
    app = App()
    <<|@app.get("/")>>
    def other(): return 2
    @app.get("/")
    def index(): return 1
    def f(): return app.routes["/"]()
  more:
    .site-packages/keeping.py: |
      class App:
          def __init__(self): self.routes = {}
          def get(self, path): return lambda given: self.routes.setdefault(path, given) and given
      class Mapped:
          tables = []
          def __init_subclass__(cls): cls.tables.append(getattr(cls, "table", 0))
  reaches_all: true
mapped:
  code: |
    from keeping import Mapped
    class Base(Mapped): pass
    class User(Base):
        table = <<1|2>>
    def f(): return Base.tables[-1]
virtual_subclass:
  code: |
    from collections.abc import Sized
    class A: pass
    <<Sized.register(A)|>>
    def f(): return issubclass(A, Sized)
  reaches_all: true

# Packages and their names.
held_package:
  tests: |
    def test_hit(): assert pytest.importorskip("kit").config.N == 1
  more:
    kit/__init__.py: from . import config
    kit/config.py: N = <<1|2>>
dropped_submodule:
  reaches_all: true
  tests: |
    import tools
    def test_hit(): assert tools.ops.mul()
  more:
    tools/__init__.py: <<from .ops import add|>>
    tools/ops.py: |
      def add(): return 1
      def mul(): return 1
renamed_package:
  tests: |
    import renamed
    def test_hit():
        from renamed.k import N
        assert N == 1
  more:
    renamed.py: __path__ = [__file__.replace("renamed.py", "lib")]
    lib/k.py: N = <<1|2>>
script:
  code: |
    def check(n): assert n == 1
    if __name__ == "__main__":
        done = check(<<1|2>>)
  tests: |
    def test_hit(): subprocess.run([sys.executable, m.__file__], check=True)
  reaches_all: true

# Code that is read.
signature:
  reasons:
    test_hit: during the test, its process inspects that function
  code: |
    class A:
        def signed(self, <<x|y>>): pass
  tests: |
    def test_hit():
        [(_, method)] = inspect.getmembers(m.A, inspect.isfunction)
        assert "x" in inspect.signature(method).parameters
annotation:
  code: |
    import typing
    X = <<1|2>>
    def route(x: typing.Literal[X]): pass
  tests: |
    def test_hit(): assert "[1]" in str(inspect.signature(m.route))
quoted_annotation:
  code: |
    import msgspec
    class Item(msgspec.Struct):
        n: <<int|str>>
    class Order(msgspec.Struct):
        items: "list[Item]"
  tests: |
    import msgspec
    def test_hit(): assert msgspec.convert({"items": [{"n": 1}]}, m.Order)
dispatched:
  code: |
    import functools
    @functools.singledispatch
    def show(x): return 1
    @show.register
    def _(x: <<int|float>>): return 2
    def f(): return show(0.5)
  reaches_all: true
comment:
  code: |
    class A:
        x = 1  # <<a|b>>
        y = 2
  tests: |
    def test_hit_first(): assert "# a" in inspect.getsource(m.A)
    def test_hit_second(): assert "# a" in inspect.getsource(m.A)
package_data:
  code: X = <<1|2>>
  tests: |
    import pkgutil
    def test_hit(): assert b"X = 1" in pkgutil.get_data("eng", "NAME.py")
grepped:
  code: X = <<1|2>>
  tests: |
    def test_hit_file(): subprocess.run(["grep", "X = 1", m.__file__], check=True)
    def test_hit_folder(): subprocess.run("grep -r 'Y = 1' notes", shell=True, check=True)
  more:
    notes/a.py: Y = <<1|2>>
    tests/test_notes.py: import notes.a
removed_namesake:
  code: |
    def f(): return <<1|2>>
  tests: |
    def test_hit(): assert m.f() == 1
    import shutil
    def test_miss_removing(tmp_path):
        (tmp_path / "eng").mkdir()
        shutil.rmtree(tmp_path)
listed:
  tests: |
    def test_hit_open(): assert len(open("sizes/a.bin").read()) == 1
    def test_hit_size(): assert [e.stat().st_size for e in os.scandir("sizes")] == [1]
  more:
    sizes/a.bin: <<1|22>>
