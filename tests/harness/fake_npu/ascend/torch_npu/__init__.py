"""The simulated torch_npu. package.py fills it."""

from tests.harness.fake_npu import package

package.fill(globals())
