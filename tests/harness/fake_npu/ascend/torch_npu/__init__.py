from tests.harness.fake_npu import package

package.fill(globals())
